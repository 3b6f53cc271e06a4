"""A finished run's networks: from stored snapshots, or from training it again up to them."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from groklab.config.moments import Moments
from groklab.config.schema import Config, MeasureConfig
from groklab.engine.choosing import starting_network
from groklab.errors import GroklabError, InputError
from groklab.grids.resolving import to_config
from groklab.networks.network import Network
from groklab.runs.run import IMPORTED, SHORT_ID, Run, columns_of, home_of
from groklab.runs.store import WritableStore
from groklab.runs.weights import Snapshot, read_snapshot, write_snapshot
from groklab.sweeps.pools import Hardware
from groklab.sweeps.progress import Observer
from groklab.sweeps.runner import Runner

KEPT_BYTES = 10**9  # of one request's snapshots. The rest are used and dropped
RELATIVE_ERROR, ABSOLUTE_ERROR = 1e-3, 1e-6  # within which a replay matches
_COMPARED = ("train_loss", "test_loss", "weight_norm")

log = logging.getLogger(__name__)


def require_weights(run: Run) -> None:
    name = f"Run {run.id[:SHORT_ID]}"
    if run.engine == IMPORTED:
        raise InputError(f"{name} was imported from a log, so it has no weights to look at.")
    if run.status == "crashed":
        raise InputError(f"{name} crashed, so it has no weights to look at. {run.error}")


def steps_of(run: Run, moments: Moments) -> list[int]:
    name, reached = f"Run {run.id[:SHORT_ID]}", _milestones(run)
    if not moments.is_lenient and (last := max(moments.steps, default=0)) > run.steps:
        raise InputError(f"{name} ended at step {run.steps:,}, before step {last:,}.")
    if not moments.is_lenient and (missed := moments.milestones - reached.keys()):
        raise InputError(f"{name} never reached t_{min(missed)}. It ended at step {run.steps:,}.")
    own = (step for label, step in reached.items() if label in moments.milestones)
    return sorted({*moments.steps_up_to(run.steps), *own})


def _milestones(run: Run) -> dict[str, int]:
    steps = {"mem": run.t_mem, "gen": run.t_gen, "end": run.steps}
    return {label: step for label, step in steps.items() if step is not None}


def departure(run: Run, replay: Run) -> int | None:
    """The step after the last one up to which their traces agree, unless they always do."""
    first, second = columns_of(run), columns_of(replay)
    steps, *places = np.intersect1d(first["step"], second["step"], return_indices=True)
    then, now = (
        np.array([trace[key] for key in _COMPARED])[:, place]
        for trace, place in zip((first, second), places, strict=True)
    )
    agrees = np.isclose(now, then, RELATIVE_ERROR, ABSOLUTE_ERROR, equal_nan=True).all(axis=0)
    return None if agrees.all() else int(np.append(0, steps + 1)[agrees.argmin()])


def warn_of_departure(run: Run, step: int) -> None:
    trained = f"{run.provenance.get('device')} with kernel {run.provenance.get('kernel')}"
    log.warning(
        "The replay of run %s does not match its stored trace from step %d, so later weights are "
        "those of a similar run. Other hardware, libraries or plug-in code do this. "
        "It was trained on %s.",
        *(run.id[:SHORT_ID], step, trained),
    )


@dataclass(eq=False)
class Snapshots:
    """One run's."""

    run: Run
    paths: dict[int, Path] = field(init=False)

    def __post_init__(self) -> None:
        require_weights(self.run)
        self.config = to_config(self.run.settings)
        self.store = WritableStore(home_of(self.run))
        labels = self.store.saved_labels(self.run.id)
        by_label = _milestones(self.run.with_thresholds()) if labels else {}
        by_label |= {label: int(label) for label in labels if label.isdigit()}
        self.paths = {by_label[label]: path for label, path in labels.items() if label in by_label}
        self.departs_at: int | None = None

    @cached_property
    def start(self) -> Network:
        return starting_network(self.config)

    def network(self, step: int) -> Network:
        weights, departs_at = read_snapshot(self.paths[step])
        self.departs_at = self.departs_at if departs_at is None else departs_at
        return replace(self.start, weights=weights, step=step, matches_trace=departs_at is None)

    def replay_config(self, last: int) -> Config:
        train = self.config.train.model_copy(update={"steps": max(1, last), "stop": "budget"})
        return self.config.changed(train=train, measure=MeasureConfig())


class Replayer:
    """Keeps its workers, and counts what it stores, from one group of runs to the next."""

    def __init__(self, runner: Runner, scratch: WritableStore, room: float) -> None:
        self._runner, self._scratch, self._room = runner, scratch, room

    @contextmanager
    def having(self, wanted: Mapping[Snapshots, Collection[int]]) -> Iterator[None]:
        """Inside, each has those steps."""
        missing = {of: steps for of in wanted if (steps := set(wanted[of]) - of.paths.keys())}
        configs = {of: of.replay_config(max(steps)) for of, steps in missing.items()}
        shared: dict[str, Config] = {}  # runs that differ in their budgets alone have one replay
        for of, config in configs.items():
            steps_so_far = shared.get(config.id, config).snapshots.steps
            shared[config.id] = config.changed(snapshots=Moments(steps_so_far | missing[of]))
        replays = {run.id: run for run in self._runner.train([*shared.values()], force=True)}
        for of, config in configs.items():
            self._take(of, replays[config.id], missing[of])
        yield
        for id in replays:
            self._scratch.forget_observations(id)

    def _take(self, of: Snapshots, replay: Run, steps: Collection[int]) -> None:
        made = self._scratch.saved_labels(replay.id)
        if replay.status == "crashed" or not all(str(step) in made for step in steps):
            cause = replay.error or f"It diverged at step {replay.steps:,}."
            raise GroklabError(f"The replay of run {of.run.id[:SHORT_ID]} failed. {cause}")
        departs_at = departure(of.run, replay)
        for step in steps:
            of.paths[step] = path = made[str(step)]
            snapshot = read_snapshot(path)
            if departs_at is not None and step >= departs_at:
                write_snapshot(path, snapshot := Snapshot(snapshot.weights, departs_at))
            self._room -= path.stat().st_size
            if self._room >= 0:
                with suppress(OSError):  # a store may be read-only, or full
                    write_snapshot(of.store.snapshot_path(of.run.id, step), snapshot)


@contextmanager
def replayer(
    hardware: Hardware, observer: Observer, *, keeps_all: bool = False
) -> Iterator[Replayer]:
    with TemporaryDirectory(prefix="groklab-") as folder:
        scratch = WritableStore(folder)
        with Runner(scratch, hardware, observer) as runner:
            yield Replayer(runner, scratch, math.inf if keeps_all else KEPT_BYTES)


def network_of(run: Run, step: int, hardware: Hardware, observer: Observer) -> Network:
    snapshots = Snapshots(run)
    with replayer(hardware, observer) as replay, replay.having({snapshots: [step]}):
        net = snapshots.network(step)
    if snapshots.departs_at is not None:
        warn_of_departure(run, snapshots.departs_at)
    return net
