"""Applies measures to finished runs, and keeps the values beside each run."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count

from groklab.config.moments import Moments
from groklab.networks.registry import MEASURES, measured
from groklab.plugins.fingerprint import fingerprint
from groklab.plugins.witness import difference, recorded
from groklab.runs.measured import Measured, measured_path, read_measured, write_measured
from groklab.runs.run import Run, home_of
from groklab.runs.trace import Trace
from groklab.sweeps.pools import Hardware, worker_count
from groklab.sweeps.progress import Observer
from groklab.sweeps.replaying import Snapshots, replayer, steps_of

RUNS_PER_WORKER = 4  # replayed before they are measured, which bounds the scratch space

Points = dict[int, dict[str, float]]
"""Each column's value, by step."""

Counter = Callable[[int, int], None]
"""It is told how many networks are measured, and how many there are."""


def _points(trace: Trace) -> Points:
    columns = [key for key in trace if key != "step"]
    return {int(step): {c: trace[c][i] for c in columns} for i, step in enumerate(trace["step"])}


def _trace(points: Points, steps: Sequence[int]) -> Trace:
    columns = dict.fromkeys(column for step in steps for column in points[step])
    return {"step": steps} | {c: [points[s].get(c, math.nan) for s in steps] for c in columns}


class Measuring:
    """Some measures of one run: what is stored, and what is still to do."""

    def __init__(self, run: Run, names: Sequence[str], moments: Moments) -> None:
        self.run, self.snapshots, self._steps = run, Snapshots(run), steps_of(run, moments)
        self._codes = {n: MEASURES[n].plugin and fingerprint(MEASURES[n].plugin) for n in names}
        self._path = measured_path(home_of(run), run.id)
        self._stored = read_measured(self._path)
        self._points = {name: self._stored_points(name) for name in names}
        self.missing = [s for s in self._steps if any(s not in p for p in self._points.values())]

    @property
    def needed_steps(self) -> list[int]:
        needs_final = self.missing and any(MEASURES[name].reads_final for name in self._points)
        return [*self.missing, self.run.steps] if needs_final else self.missing

    def _stored_points(self, name: str) -> Points:
        """A user's measure must also repeat its last value, which shows an edit to a helper."""
        stored = self._stored.get(name)
        if not stored or stored.code != self._codes[name]:
            return {}
        points = _points(stored.trace)
        if not stored.code:
            return points
        if (last := max(points)) not in self.snapshots.paths:
            return {}
        values = points[last], measured(name, self.snapshots.network(last))
        then, now = ({column: recorded(v) for column, v in each.items()} for each in values)
        return {} if difference(then, now) else points

    def try_out(self) -> None:
        """On the starting weights, so that a mistake shows before a long replay."""
        if 0 in self.missing:
            for name in self._points:
                measured(name, self.snapshots.start)

    def finish(self, tick: Callable[[], None]) -> dict[str, Trace]:
        """A trace for each measure. Its snapshots must be at hand."""
        for step in self.missing:
            net = self.snapshots.network(step)
            for name, points in self._points.items():
                if step not in points:
                    points[step] = measured(name, net)
            tick()
        if self.missing and self.snapshots.departs_at is None:
            for name, points in self._points.items():
                self._stored[name] = Measured(_trace(points, sorted(points)), self._codes[name])
            with suppress(OSError):  # a store may be read-only, or full
                write_measured(self._path, self._stored)
        return {name: _trace(points, self._steps) for name, points in self._points.items()}


def measure_runs(
    runs: Sequence[Run],
    names: Sequence[str],
    moments: Moments,
    hardware: Hardware,
    observer: Observer,
    counter: Counter = lambda done, total: None,
) -> Iterator[tuple[Measuring, dict[str, Trace]]]:
    """Each run's work, with a trace for each measure."""
    waiting = deque(Measuring(run, names, moments) for run in runs)
    total, done = sum(len(work.missing) for work in waiting), count(1)
    if waiting:
        waiting[0].try_out()
    size = RUNS_PER_WORKER * worker_count(hardware.jobs)
    with replayer(hardware, observer) as replay:
        while group := [waiting.popleft() for _ in range(min(size, len(waiting)))]:
            replay.fetch({work.snapshots: work.needed_steps for work in group})
            for work in group:
                yield work, work.finish(lambda: counter(next(done), total))
