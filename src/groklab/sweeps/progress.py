"""How far a sweep has come, and how long it has left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from groklab.config.schema import Config
from groklab.runs.checkpoint import Checkpoint
from groklab.runs.run import Run


@dataclass
class Progress:
    total: int  # runs to train, without those already stored
    workers: int
    done: int = 0
    latest: Run | None = None
    active: Sequence[tuple[Config, Checkpoint]] = field(default_factory=list)
    _steps_done: int = 0
    _seconds_done: float = 0.0

    def add_finished(self, run: Run) -> None:
        self.done += 1
        self.latest = run
        self._steps_done += run.steps
        self._seconds_done += run.seconds or 0.0

    def seconds_left(self) -> float | None:
        """Expects runs like those finished so far, and until one is, runs that fill the budget."""
        remaining = [
            at.seconds / at.step * (self._expected_steps(config, at) - at.step)
            for config, at in self.active
        ]
        if self.done:
            per_run = self._seconds_done / self.done
        elif remaining:
            per_run = (sum(remaining) + sum(at.seconds for _, at in self.active)) / len(remaining)
        else:
            return None
        waiting = self.total - self.done - len(remaining)
        return max([(sum(remaining) + waiting * per_run) / self.workers, *remaining])

    def _expected_steps(self, config: Config, at: Checkpoint) -> float:
        knows_its_end = at.last_step < config.train.steps or config.train.stop == "budget"
        if knows_its_end or not self.done:
            return at.last_step
        return min(at.last_step, max(self._steps_done / self.done, 1.5 * at.step))


Observer = Callable[[Progress], None]
