"""Trains the configs that a store lacks.

Workers advance a run a few seconds at a time and hand its whole state back. Progress,
checkpoints and recovery from a dead worker all follow from that.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field

from groklab.config.schema import Config
from groklab.engine.provenance import NUMERICS_VERSION
from groklab.errors import GroklabError
from groklab.files import check_folder
from groklab.runs.checkpoint import Checkpoint
from groklab.runs.collection import Runs
from groklab.runs.run import Run, crashed_run, finished_run
from groklab.runs.store import Store
from groklab.sweeps.cluster import dask_pool
from groklab.sweeps.continuing import keep_end, starting_point
from groklab.sweeps.pools import RUNS_PER_SLICE, Hardware, Pool, local_pool, shape_of
from groklab.sweeps.progress import Observer, Progress
from groklab.sweeps.worker import TrainingError, WorkerDiedError

CHECKPOINT_SECONDS = 30.0
POLL_SECONDS = 2.0  # a cluster may have grown
MAX_DEATHS_IN_A_ROW = 3

log = logging.getLogger(__name__)


def train_missing(
    configs: Sequence[Config],
    store: Store,
    hardware: Hardware | None = None,
    *,
    force: bool = False,
    observer: Observer = lambda progress: None,
    locks: Mapping[str, str | None] | None = None,
    cost: Callable[[Config], float] | None = None,
) -> Runs:
    """The run of every config, in order. `locks` gives the lock to record, by run id.

    Runs with the highest `cost` start first, so that no long one is left alone at the end.
    """
    hardware = hardware or Hardware()
    runs = {config.id: run for config in configs if (run := store._finished(config.id))}
    if force:
        if any(run.lock for run in runs.values()):
            raise GroklabError(f"--force would overwrite runs of a locked study in {store.path}.")
        runs = {}
    outdated = sum(run.provenance["numerics"] < NUMERICS_VERSION for run in runs.values())
    if outdated:
        log.warning("%d stored runs predate a fix to the engine. --force retrains them.", outdated)
    if jobs := [_Job(config) for config in configs if config.id not in runs]:
        check_folder(store.path)
        with (local_pool if hardware.client is None else dask_pool)(hardware) as pool:
            if cost and 1 < pool.slots() < len(jobs):
                jobs = sorted((_Job(j.config, cost(j.config)) for j in jobs), key=lambda j: -j.cost)
            sweep = _Sweep(pool, store, force, observer, locks or {})
            runs |= sweep.run(jobs, RUNS_PER_SLICE[hardware.device])
    return Runs(runs[config.id] for config in configs)


@dataclass
class _Job:
    config: Config
    cost: float = 1.0
    at: Checkpoint | None = None
    deaths: int = 0
    saved: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class _Lane:
    """Runs that are trained together: one on a core, and many of one shape on a GPU."""

    queue: deque[_Job]  # the waiting runs that may join
    full_size: int
    size: int  # smaller after a failure
    jobs: list[_Job] = field(default_factory=list)


@dataclass
class _Sweep:
    pool: Pool
    store: Store
    force: bool
    observer: Observer
    locks: Mapping[str, str | None]

    def run(self, jobs: Sequence[_Job], together: int) -> dict[str, Run]:
        self.queues: dict[Hashable, deque[_Job]] = {}
        for job in jobs:
            self.queues.setdefault(together > 1 and shape_of(job.config), deque()).append(job)
        self.progress = Progress(len(jobs), self.pool.workers(), self.pool.describe())
        self.progress.cost_waiting = sum(job.cost for job in jobs)
        self.lanes: list[_Lane] = []
        self.slices: dict[Future[list[Checkpoint]], _Lane] = {}
        self.runs: dict[str, Run] = {}
        try:
            self._report()
            while len(self.runs) < len(jobs):
                self._open_lanes(together)
                for future in wait(self.slices, POLL_SECONDS, FIRST_COMPLETED).done:
                    self._handle(self.slices.pop(future), future)
        except (KeyboardInterrupt, GroklabError) as error:
            with suppress(OSError):
                for job in self._active():
                    self._save_checkpoint(job)
            if isinstance(error, KeyboardInterrupt):
                log.warning(
                    "Interrupted. Finished runs are stored, and the same command continues."
                )
            raise
        return self.runs

    def _open_lanes(self, together: int) -> None:
        slots, self.progress.workers = self.pool.slots(), self.pool.workers()
        for queue in self.queues.values():
            size = min(together, math.ceil(len(queue) / self.progress.workers))
            while queue and len(self.lanes) < slots:
                self.lanes.append(_Lane(queue, size, size))
                self._submit(self.lanes[-1])

    def _submit(self, lane: _Lane) -> None:
        while lane.queue and len(lane.jobs) < lane.size:
            lane.jobs += self._begin(lane.queue.popleft())
        if not lane.jobs:
            return self.lanes.remove(lane)
        runs = [(job.config, job.at) for job in lane.jobs[: lane.size]]
        try:
            future = self.pool.submit(runs, self.progress.total - self.progress.done)
        except TrainingError as error:
            future = Future()
            future.set_exception(error)
        self.slices[future] = lane
        return None

    def _begin(self, job: _Job) -> list[_Job]:
        self.progress.add_started(job.cost)
        if self.force:
            return [job]
        if run := self.store._finished(job.config.id):
            self._record(run)  # another sweep on this store got there first
            return []
        job.at = starting_point(job.config, self.store, extend=not self._lock_of(job))
        job.saved = time.monotonic()
        self.progress.continued += job.at is not None
        return [job]

    def _handle(self, lane: _Lane, future: Future[list[Checkpoint]]) -> None:
        try:
            checkpoints = future.result()
        except (TrainingError, WorkerDiedError) as error:
            self._fail(lane, error)
            checkpoints = []
        for job, at in zip(list(lane.jobs), checkpoints, strict=False):
            job.at, job.deaths = at, 0
            self.store._save_weights(job.config.id, at.saved_weights)
            at.saved_weights.clear()
            if at.finished:
                self._end(lane, job, finished_run(job.config, at, self._lock_of(job)))
        self._submit(lane)
        for job in lane.jobs:
            if time.monotonic() - job.saved >= CHECKPOINT_SECONDS:
                self._save_checkpoint(job)
        self._report()

    def _fail(self, lane: _Lane, error: Exception) -> None:
        """A batch is halved until it fits or the fault is one run's."""
        if (sent := min(len(lane.jobs), lane.size)) > 1:
            lane.size = sent // 2
            return
        job = lane.jobs[0]
        job.deaths += 1
        if isinstance(error, TrainingError) or job.deaths == MAX_DEATHS_IN_A_ROW:
            self._end(lane, job, crashed_run(job.config, str(error)))
            lane.size = lane.full_size

    def _end(self, lane: _Lane, job: _Job, run: Run) -> None:
        crashed = run.status == "crashed"
        # A crash under --force must not replace a result.
        if not (crashed and self.store._has_finished(run.id)):
            run = self.store._save(run)
        if job.at and not crashed and not run.lock:  # a lock fixes its runs' budgets
            keep_end(job.config, run, job.at, self.store)
        lane.jobs = [other for other in lane.jobs if other is not job]
        job.at = None
        self._record(run)

    def _lock_of(self, job: _Job) -> str | None:
        return self.locks.get(job.config.id)

    def _active(self) -> list[_Job]:
        return [job for lane in self.lanes for job in lane.jobs]

    def _record(self, run: Run) -> None:
        self.runs[run.id] = run
        self.progress.add_finished(run)
        self._report()

    def _save_checkpoint(self, job: _Job) -> None:
        if job.at:
            job.at.save(self.store._checkpoint_path(job.config.id))
        job.saved = time.monotonic()

    def _report(self) -> None:
        self.progress.active = [(job.config, job.at) for job in self._active() if job.at]
        self.observer(self.progress)
