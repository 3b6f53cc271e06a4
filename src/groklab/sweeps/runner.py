"""Trains the configs that a store lacks.

Workers advance a run a few seconds at a time and hand its whole state back. Progress,
checkpoints and recovery from a dead worker all follow from that.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import cache

from groklab.config.schema import Config
from groklab.engine.kernels import available_kernels, chosen_kernel
from groklab.engine.provenance import NUMERICS_VERSION
from groklab.errors import GroklabError, InputError
from groklab.files import check_folder
from groklab.runs.checkpoint import Checkpoint
from groklab.runs.collection import Runs
from groklab.runs.run import Run, crashed_run, finished_run
from groklab.runs.store import Store
from groklab.sweeps.progress import Observer, Progress
from groklab.sweeps.worker import TrainingError, Worker, WorkerDiedError

SLICE_SECONDS = 2.0
CHECKPOINT_SECONDS = 30.0
MAX_DEATHS_IN_A_ROW = 3
MAX_JOBS = 1024

log = logging.getLogger(__name__)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(jobs: int | None) -> int:
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"jobs={jobs} is not allowed. It must be from 1 to {MAX_JOBS}.")
    return jobs or usable_cores()


@cache
def _say_once_if_slow() -> None:
    if not available_kernels():
        log.warning(
            "groklab was installed without a C++ compiler, so it trains on the slower plain JAX "
            "path. Install GCC or Clang and reinstall groklab to get the native kernel."
        )


def train_missing(
    configs: Sequence[Config],
    store: Store,
    *,
    jobs: int | None = None,
    force: bool = False,
    observer: Observer = lambda progress: None,
    locks: Mapping[str, str | None] | None = None,
) -> Runs:
    """The run of every config, in order. `locks` gives the lock to record, by run id."""
    workers = worker_count(jobs)
    runs = {config.id: run for config in configs if (run := store._finished(config.id))}
    if force:
        if any(run.lock for run in runs.values()):
            raise GroklabError(f"--force would overwrite runs of a locked study in {store.path}.")
        runs = {}
    outdated = sum(run.provenance["numerics"] < NUMERICS_VERSION for run in runs.values())
    if outdated:
        log.warning("%d stored runs predate a fix to the engine. --force retrains them.", outdated)
    missing = [config for config in configs if config.id not in runs]
    if missing:
        check_folder(store.path)
        chosen_kernel()
        _say_once_if_slow()
        workers = min(workers, len(missing))
        runs |= _Sweep(missing, store, workers, force, observer, locks or {}).run()
    return Runs(runs[config.id] for config in configs)


@dataclass
class _Job:
    config: Config
    at: Checkpoint | None
    deaths: int = 0
    saved: float = field(default_factory=time.monotonic)


class _Sweep:
    def __init__(
        self,
        configs: Sequence[Config],
        store: Store,
        workers: int,
        force: bool,
        observer: Observer,
        locks: Mapping[str, str | None],
    ) -> None:
        self.waiting = deque(configs)
        self.store, self.force, self.observer, self.locks = store, force, observer, locks
        self.progress = Progress(total=len(configs), workers=workers)
        self.workers: list[Worker] = []
        self.jobs: dict[int, _Job] = {}  # by worker
        self.slices: dict[Future[Checkpoint], int] = {}
        self.runs: dict[str, Run] = {}

    def run(self) -> dict[str, Run]:
        try:
            self._report()
            for slot in range(self.progress.workers):
                self.workers.append(Worker())
                self._start_next(slot)
            while self.slices:
                for future in wait(self.slices, return_when=FIRST_COMPLETED).done:
                    self._handle(self.slices.pop(future), future)
        except KeyboardInterrupt:
            for job in self.jobs.values():
                self._save_checkpoint(job)
            log.warning("Interrupted. Finished runs are stored, and the same command continues.")
            raise
        finally:
            for worker in self.workers:
                worker.close()
        return self.runs

    def _start_next(self, slot: int) -> None:
        while self.waiting:
            config = self.waiting.popleft()
            if not self.force and (run := self.store._finished(config.id)):
                self._record(run)  # another sweep on this store got there first
                continue
            at = None if self.force else self.store._checkpoint(config.id)
            if at and at.provenance["numerics"] != NUMERICS_VERSION:
                at = None
            self.jobs[slot] = _Job(config, at)
            self._submit(slot)
            return

    def _submit(self, slot: int) -> None:
        job = self.jobs[slot]
        self.slices[self.workers[slot].advance(job.config, job.at, SLICE_SECONDS)] = slot

    def _handle(self, slot: int, future: Future[Checkpoint]) -> None:
        job = self.jobs[slot]
        try:
            job.at, job.deaths = future.result(), 0
        except TrainingError as error:
            return self._end(slot, crashed_run(job.config, str(error)))
        except WorkerDiedError as error:
            self.workers[slot].close()
            self.workers[slot] = Worker()
            job.deaths += 1
            if job.deaths == MAX_DEATHS_IN_A_ROW:
                return self._end(slot, crashed_run(job.config, str(error)))
            return self._submit(slot)
        self.store._save_weights(job.config.id, job.at.saved_weights)
        job.at.saved_weights.clear()
        if job.at.finished:
            return self._end(slot, finished_run(job.config, job.at, self.locks.get(job.config.id)))
        self._submit(slot)
        if time.monotonic() - job.saved >= CHECKPOINT_SECONDS:
            self._save_checkpoint(job)
        return self._report()

    def _end(self, slot: int, run: Run) -> None:
        # A crash under --force must not replace a result.
        if run.status != "crashed" or not self.store._has_finished(run.id):
            run = self.store._save(run)
        del self.jobs[slot]
        self._record(run)
        self._start_next(slot)

    def _record(self, run: Run) -> None:
        self.runs[run.id] = run
        self.progress.add_finished(run)
        self._report()

    def _save_checkpoint(self, job: _Job) -> None:
        if job.at:
            job.at.save(self.store._checkpoint_path(job.config.id))
        job.saved = time.monotonic()

    def _report(self) -> None:
        self.progress.active = [(job.config, job.at) for job in self.jobs.values() if job.at]
        self.observer(self.progress)
