"""Applies measures to finished runs, and keeps the values beside each run."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count, islice

from groklab.config.moments import Moments
from groklab.networks.registry import MEASURES, measured
from groklab.plugins.fingerprint import fingerprint
from groklab.plugins.witness import difference, recorded
from groklab.runs.measured import Measured, measured_path, read_measured, write_measured
from groklab.runs.run import Run, home_of
from groklab.runs.trace import Trace
from groklab.sweeps.pools import Hardware, worker_count
from groklab.sweeps.progress import Observer
from groklab.sweeps.replaying import Snapshots, replayer, steps_of, warn_of_departure

RUNS_PER_WORKER = 4  # replayed before they are measured, which bounds the scratch space

Points = dict[int, dict[str, float]]
"""Each column's value, by step."""


def _points(trace: Trace) -> Points:
    columns = [key for key in trace if key != "step"]
    return {int(step): {c: trace[c][i] for c in columns} for i, step in enumerate(trace["step"])}


def _trace(points: Points, steps: Sequence[int]) -> Trace:
    columns = dict.fromkeys(column for step in steps for column in points[step])
    return {"step": steps} | {c: [points[s].get(c, math.nan) for s in steps] for c in columns}


class _Work:
    """What one run still needs."""

    def __init__(self, run: Run, codes: Mapping[str, str | None], moments: Moments) -> None:
        self.snapshots, self.steps = Snapshots(run), steps_of(run, moments)
        self._run, self._codes = run, codes
        self._path = measured_path(home_of(run), run.id)
        self._final = cache(partial(self.snapshots.network, run.steps))
        self._stored = read_measured(self._path)
        known = {n: m for n, m in self._stored.items() if n in codes and self._is_current(n, m)}
        self._points = {name: _points(known[name].trace) if name in known else {} for name in codes}
        self._departures = {name: m.departs_at for name, m in known.items()}
        self.missing = [s for s in self.steps if any(s not in p for p in self._points.values())]

    def _is_current(self, name: str, stored: Measured) -> bool:
        """A user's measure must also repeat its last value, which shows an edit to a helper."""
        if not stored.code or stored.code != self._codes[name]:
            return stored.code == self._codes[name]
        step, then = max(_points(stored.trace).items())
        if not {step, self._run.steps} <= self.snapshots.paths.keys():
            return False
        now = self._measure(name, step)
        was, found = ({c: recorded(v) for c, v in point.items()} for point in (then, now))
        return not difference(was, found)

    def try_out(self) -> None:
        """On the starting weights, so that a mistake shows before a long replay."""
        if 0 in self.missing:
            for name in self._codes:
                measured(name, self.snapshots.start)

    def _measure(self, name: str, step: int) -> dict[str, float]:
        return measured(name, replace(self.snapshots.network(step), _final=self._final))

    def finish(self, tick: Callable[[], None]) -> dict[str, Trace]:
        for step in self.missing:
            for name, points in self._points.items():
                if step not in points:
                    points[step] = self._measure(name, step)
            tick()
        departures = (self.snapshots.departs_at, *self._departures.values())
        departs_at = min((step for step in departures if step is not None), default=None)
        if departs_at is not None:
            warn_of_departure(self._run, departs_at)
        if self.missing:
            for name, points in self._points.items():
                trace = _trace(points, sorted(points))
                self._stored[name] = Measured(trace, self._codes[name], departs_at)
            with suppress(OSError):  # a store may be read-only, or full
                write_measured(self._path, self._stored)
        return {name: _trace(points, self.steps) for name, points in self._points.items()}


def measure_runs(
    runs: Sequence[Run],
    names: Sequence[str],
    moments: Moments,
    hardware: Hardware,
    observer: Observer,
    on_measured: Callable[[int, int], None] = lambda done, total: None,
) -> Iterator[tuple[Run, dict[str, Trace]]]:
    """Each run with a trace for each measure. `on_measured` is told the count of networks."""
    codes = {n: MEASURES[n].plugin and fingerprint(MEASURES[n].plugin) for n in names}
    waiting = deque((run, _Work(run, codes, moments)) for run in runs)
    total, done = sum(len(work.missing) for _, work in waiting), count(1)
    for _, work in islice((item for item in waiting if item[1].missing), 1):
        work.try_out()
    size = RUNS_PER_WORKER * worker_count(hardware.jobs)
    with replayer(hardware, observer) as replay:
        while group := [waiting.popleft() for _ in range(min(size, len(waiting)))]:
            wanted = {w.snapshots: [*w.missing, run.steps] for run, w in group if w.missing}
            with replay.having(wanted):
                for run, work in group:
                    yield run, work.finish(lambda: on_measured(next(done), total))
