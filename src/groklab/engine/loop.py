"""The training loop. It advances runs by a slice of time, and hands back all of their state."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from groklab.config.schema import Config
from groklab.engine.backend import Backend, Device
from groklab.engine.choosing import open_backend
from groklab.engine.logbook import Logbook
from groklab.networks.fourier import LogitWaves
from groklab.runs.checkpoint import Checkpoint
from groklab.runs.trace import TRACE_KEYS

Started = tuple[Config, Checkpoint | None]


class Loop:
    """Keeps its last backend, which a run's next slice can then use as it stands."""

    def __init__(self, device: Device = "cpu") -> None:
        self._device = device
        self._paused: tuple[list[tuple[str, int]], Backend] | None = None

    def advance(self, runs: Sequence[Started], seconds: float = math.inf) -> list[Checkpoint]:
        """Advances as many of the runs as the backend holds, from the first.

        It ends after about `seconds`, or once half of them have finished. A trace does not depend
        on where the slices end.
        """
        backend = self._backend_for(runs)
        books = [Logbook(*run, backend, lane) for lane, run in enumerate(runs[: backend.lanes])]
        ends = _train(backend, books, seconds)
        if _awaits_replay(books[0].config, ends[0]):
            return [self._replay(books[0], ends[0], seconds)]
        if not any(end.finished for end in ends):
            self._paused = [(book.config.id, book.step) for book in books], backend
        return ends

    def _backend_for(self, runs: Sequence[Started]) -> Backend:
        paused, self._paused = self._paused, None
        if paused and paused[0] == [(config.id, at.step if at else 0) for config, at in runs]:
            return paused[1]
        del paused  # so that its memory is free for the next
        states = [at.arrays if at else None for _, at in runs]
        return open_backend([config for config, _ in runs], states, self._device)

    def _replay(self, book: Logbook, end: Checkpoint, seconds: float) -> Checkpoint:
        """Restricted loss needs the final model's frequencies, so the run is taken again."""
        provenance = end.provenance | {
            "key_frequencies": LogitWaves(book.network()).key_frequencies()
        }
        provenance.pop("began_on", None)
        start = Checkpoint(0, end.last_step, 0.0, dict.fromkeys(TRACE_KEYS, ()), provenance, {})
        (again,) = self.advance([(book.config, start)], seconds)
        return replace(again, saved_weights=end.saved_weights | again.saved_weights)


def advance(
    config: Config, start: Checkpoint | None = None, seconds: float = math.inf
) -> Checkpoint:
    return Loop().advance([(config, start)], seconds)[0]


def _awaits_replay(config: Config, end: Checkpoint) -> bool:
    wanted = config.measure.restricted_loss and "key_frequencies" not in end.provenance
    return wanted and end.finished


def _train(backend: Backend, books: Sequence[Logbook], seconds: float) -> list[Checkpoint]:
    """A finished run's lane idles until the slice ends."""
    ends = {lane: book.checkpoint() for lane, book in enumerate(books) if book.finished}
    live = {lane: book for lane, book in enumerate(books) if lane not in ends}
    enough, deadline = len(live) // 2, (now := time.perf_counter()) + seconds
    while len(live) > enough:
        count = min(backend.steps_per_call, *(book.steps_to_next_stop for book in live.values()))
        if count:
            backend.take_steps([book.step for book in books], count)
        scores = cache(backend.scores) if len(live) > 1 else backend.scores
        for lane, book in live.items():
            book.arrive(count, lambda: scores()[lane])  # noqa: B023
        before, now = now, time.perf_counter()
        for book in live.values():
            book.seconds += (now - before) / len(live)
        for lane in [lane for lane, book in live.items() if book.finished]:
            ends[lane] = live.pop(lane).checkpoint()
        if count and now >= deadline:
            break
    return [ends.get(lane) or book.checkpoint() for lane, book in enumerate(books)]
