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
    hardware: str = ""  # completes "Training 3 runs on ..."
    cost_waiting: float = 0.0  # in any unit: only its ratio to the started runs' cost counts
    done: int = 0
    continued: int = 0  # from a checkpoint, or from the end of a smaller budget
    latest: Run | None = None
    active: Sequence[tuple[Config, Checkpoint]] = field(default_factory=list)
    _steps_done: int = 0
    _seconds_done: float = 0.0
    _started: int = 0
    _cost_started: float = 0.0

    def add_started(self, cost: float) -> None:
        self._started += 1
        self._cost_started += cost
        self.cost_waiting -= cost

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
        waiting: float = self.total - self.done - len(remaining)
        if self._started:  # the dearest start first, so those that wait count for less
            waiting -= self.total - self._started
            waiting += self.cost_waiting * self._started / self._cost_started
        return max([(sum(remaining) + waiting * per_run) / self.workers, *remaining])

    def _expected_steps(self, config: Config, at: Checkpoint) -> float:
        knows_its_end = at.last_step < config.train.steps or config.train.stop == "budget"
        if knows_its_end or not self.done:
            return at.last_step
        return min(at.last_step, max(self._steps_done / self.done, 1.5 * at.step))


Observer = Callable[[Progress], None]
