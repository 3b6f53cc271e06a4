"""Trains the configs that a store lacks."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

from groklab.config.schema import Config
from groklab.engine.provenance import NUMERICS_VERSION
from groklab.engine.witness import has_code
from groklab.errors import GroklabError
from groklab.files import check_folder
from groklab.plugins.witness import Witness, difference
from groklab.runs.collection import Runs
from groklab.runs.run import Run, crashed_run
from groklab.runs.store import Store, writable
from groklab.sweeps.cluster import dask_pool
from groklab.sweeps.pools import RUNS_PER_SLICE, Hardware, LocalPool, Pool, local_pool
from groklab.sweeps.progress import Observer
from groklab.sweeps.slices import Job, Sweep
from groklab.sweeps.witnesses import witnesses

log = logging.getLogger(__name__)


class Runner(ExitStack):
    """Keeps its workers from one request to the next, until it is closed."""

    def __init__(
        self, store: Store, hardware: Hardware, observer: Observer = lambda progress: None
    ) -> None:
        super().__init__()
        self._store, self._hardware, self._observer = writable(store), hardware, observer

    def train(
        self,
        configs: Sequence[Config],
        *,
        force: bool = False,
        locks: Mapping[str, str | None] | None = None,
        cost: Callable[[Config], float] | None = None,
    ) -> Runs:
        """The run of every config, in order. `locks` gives the lock to record, by run id.

        Runs with the highest `cost` start first, so that no long one is left alone at the end.
        """
        runs = {c.id: crashed_run(c, c.task.failure) for c in configs if c.task.failure}
        sound = [config for config in configs if config.id not in runs]
        stored = {config.id: run for config in sound if (run := self._store.finished(config.id))}
        if force and any(run.lock for run in stored.values()):
            raise GroklabError(
                f"--force would overwrite runs of a locked study in {self._store.path}."
            )
        seen = self.witnesses(sound)
        failures = {id: found for id, found in seen.items() if isinstance(found, str)}
        runs |= {c.id: crashed_run(c, failures[c.id]) for c in sound if c.id in failures}
        now = {id: found for id, found in seen.items() if not isinstance(found, str)}
        runs = ({} if force else self._reusable(stored, now)) | runs
        if jobs := [Job(c, now.get(c.id)) for c in sound if c.id not in runs]:
            check_folder(self._store.path)
            if cost and 1 < self._pool.slots() < len(jobs):
                jobs = [replace(job, cost=cost(job.config)) for job in jobs]
                jobs.sort(key=lambda job: -job.cost)
            sweep = Sweep(self._pool, self._store, force, self._observer, locks or {})
            runs |= sweep.run(jobs, RUNS_PER_SLICE[self._hardware.device])
        return Runs(runs[config.id] for config in configs)

    def runs_at_once(self) -> int:
        return self._pool.workers() * RUNS_PER_SLICE[self._hardware.device]

    def witnesses(self, configs: Sequence[Config]) -> dict[str, Witness | str]:
        return witnesses(configs, self._cores) if any(map(has_code, configs)) else {}

    @cached_property
    def _cores(self) -> LocalPool:
        here = self._hardware.jobs if self._hardware.client is None else None
        return self.enter_context(local_pool(Hardware(here)))

    @cached_property
    def _pool(self) -> Pool:
        if self._hardware.client is not None:
            return self.enter_context(dask_pool(self._hardware))
        if self._hardware.device == "cpu":
            return self._cores
        return self.enter_context(local_pool(self._hardware))

    def _reusable(self, stored: dict[str, Run], now: Mapping[str, Witness]) -> dict[str, Run]:
        changed = [
            r for r in stored.values() if difference(r.provenance.get("witness"), now.get(r.id))
        ]
        if any(run.lock for run in changed):
            raise GroklabError(
                f"A plug-in behaves differently from when the locked runs in {self._store.path} "
                "were trained. Restore the code or file that it uses, or start another study."
            )
        if aside := [self._store.set_aside(stored.pop(run.id).id) for run in changed]:
            log.warning(
                "A plug-in behaves differently from when %d stored run(s) were trained, though its "
                "own source is the same. Training them again. The old ones are kept, such as %s.",
                *(len(aside), aside[0]),
            )
        witnessed_now = (run for run in stored.values() if now.get(run.id))
        if unseen := sum("witness" not in run.provenance for run in witnessed_now):
            log.warning(
                "%d stored run(s) of a plug-in have no witness, so an edit to a helper or file "
                "that it uses would go unnoticed. --force trains them again.",
                unseen,
            )
        outdated = sum(run.provenance["numerics"] < NUMERICS_VERSION for run in stored.values())
        if outdated:
            log.warning(
                "%d stored runs predate a fix to the engine. --force retrains them.", outdated
            )
        return stored


def train_missing(
    configs: Sequence[Config],
    store: Store,
    hardware: Hardware | None = None,
    *,
    observer: Observer = lambda progress: None,
    **how: Any,
) -> Runs:
    """One request to a Runner, whose `train` takes `how`."""
    with Runner(store, hardware or Hardware(), observer) as runner:
        return runner.train(configs, **how)
