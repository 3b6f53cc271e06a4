"""Where slices are trained: on this machine's cores, on its GPU, or on a Dask cluster."""

import logging
import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from groklab.config.schema import Config
from groklab.engine.kernels import available_kernels, chosen_kernel
from groklab.errors import InputError, unknown
from groklab.models.architecture import Architecture
from groklab.runs.checkpoint import Checkpoint
from groklab.sweeps.worker import ENVIRONMENTS, Device, Started, Workers, check_device, request_for
from groklab.tasks.build import build_table
from groklab.tasks.table import training_rows

MAX_JOBS = 1024
# Every slice ends by sending its runs' whole state back, and a GPU's holds hundreds of runs.
SLICE_SECONDS = {"cpu": 2.0, "gpu": 60.0}
RUNS_PER_SLICE = {"cpu": 1, "gpu": 512}

log = logging.getLogger(__name__)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def worker_count(jobs: int | None) -> int:
    if jobs is not None and not 1 <= jobs <= MAX_JOBS:
        raise InputError(f"jobs={jobs} is not allowed. It must be from 1 to {MAX_JOBS}.")
    return jobs or usable_cores()


@dataclass(frozen=True)
class Hardware:
    """What the user asked to train on."""

    jobs: int | None = None
    device: Device = "cpu"
    client: Any = None  # a Dask client, or its scheduler's address

    def __post_init__(self) -> None:
        worker_count(self.jobs)
        if self.device not in ENVIRONMENTS:
            raise unknown("device", self.device, ENVIRONMENTS)


class Pool(Protocol):
    def describe(self) -> str: ...

    def workers(self) -> int: ...

    def slots(self) -> int:
        """How many slices to keep in flight."""

    def submit(self, runs: Sequence[Started], unfinished: int) -> Future[list[Checkpoint]]: ...


class LocalPool:
    def __init__(self, hardware: Hardware) -> None:
        self._device, self._cores = hardware.device, worker_count(hardware.jobs)
        self._workers, self._threads = Workers(hardware.device), ThreadPoolExecutor(self.workers())

    def describe(self) -> str:
        return "the GPU" if self._device == "gpu" else f"{self._cores} core(s)"

    def workers(self) -> int:
        return 1 if self._device == "gpu" else self._cores

    def slots(self) -> int:
        return self.workers()

    def submit(self, runs: Sequence[Started], unfinished: int) -> Future[list[Checkpoint]]:
        threads = max(1, min(self._cores, usable_cores()) // unfinished)  # shares out idle cores
        request = request_for(runs, SLICE_SECONDS[self._device], threads)
        return self._threads.submit(self._workers.advance, request)

    def close(self) -> None:
        self._workers.close()
        self._threads.shutdown()


@contextmanager
def local_pool(hardware: Hardware) -> Iterator[Pool]:
    check_device(hardware.device)
    if hardware.device == "cpu" and not chosen_kernel():
        _say_once_if_slow()
    pool = LocalPool(hardware)
    try:
        yield pool
    finally:
        pool.close()


@cache
def _say_once_if_slow() -> None:
    if not available_kernels():
        log.warning(
            "groklab was installed without a C++ compiler, so it trains on the slower plain JAX "
            "path. Install GCC or Clang and reinstall groklab to get the native kernel."
        )


def shape_of(config: Config) -> Hashable:
    """Equal for runs that one compiled program can train together."""
    if config.measure.resolved():
        return config.id  # measures and saved weights are taken a run at a time
    table, changes = build_table(config.task), config.intervention
    return (
        Architecture.of(config, table),
        (table.rows, training_rows(table.rows, config.task.train_fraction)),
        (config.train.batch_size, config.train.loss, config.train.precision),
        (config.optimizer.name, config.optimizer.plugin, config.optimizer.decay_biases),
        (changes.grokfast > 0, changes.orthograd, changes.norm is None, changes.stablemax),
    )
