"""One run's trace, milestones and snapshots, and when it next logs and stops."""

from collections.abc import Callable
from typing import Any

from groklab.config.schema import Config
from groklab.engine import schedule
from groklab.engine.backend import Backend, Scores
from groklab.engine.logged_measures import logged_measures
from groklab.networks.network import Network
from groklab.runs.checkpoint import Arrays, Checkpoint
from groklab.runs.outcome import blew_up, milestones_of
from groklab.runs.trace import TRACE_KEYS, rounded


def _provenance(here: dict[str, Any], start: Checkpoint | None) -> dict[str, Any]:
    """Other hardware rounds differently, so the trace is then that of no unbroken run."""
    if not start:
        return here
    then, now = (f"{p['device']}, kernel {p['kernel']}" for p in (start.provenance, here))
    kept = {k: v for k, v in start.provenance.items() if k in ("began_on", "key_frequencies")}
    return here | ({"began_on": then} if then != now else {}) | kept


class Logbook:
    def __init__(self, config: Config, start: Checkpoint | None, backend: Backend, lane: int):
        self.config, self._backend, self._lane = config, backend, lane
        self.step, self.seconds = (start.step, start.seconds) if start else (0, 0.0)
        logged = start.trace if start else dict.fromkeys(TRACE_KEYS, ())
        self._trace = {key: list(column) for key, column in logged.items()}
        self._milestones = milestones_of(config.settings)
        self._reached = dict(start.reached or {}) if start else {}
        for name, milestone in self._milestones.items():
            self._reached.setdefault(name, milestone.first_step(self._trace))
        self._provenance = _provenance(backend.provenance, start)
        self._measures = logged_measures(config, self._provenance.get("key_frequencies"))
        # measure.save_weights names a file by its label, and a snapshot goes by its step.
        self._labels = set((config.measure.save_weights or "").split())
        steps = config.snapshots.steps_up_to(config.train.steps)
        self._labels.update(map(str, steps))
        self._save_steps = sorted(int(label) for label in self._labels if label.isdigit())
        self._saved: dict[str, Arrays] = {}
        self._plan()

    def _plan(self) -> None:
        steps, train = self._trace["step"], self.config.train
        self._last_step = schedule.last_step(self._reached["gen"], train)
        due = schedule.next_log_step(int(steps[-1]), train) if steps else 0
        self._next_log = min(due, self._last_step)
        self.finished = self.step >= self._last_step or (bool(steps) and blew_up(self._trace))

    @property
    def steps_to_next_stop(self) -> int:
        save = next((step for step in self._save_steps if step > self.step), self._next_log)
        return min(self._next_log, save) - self.step

    def arrive(self, count: int, scores: Callable[[], Scores]) -> None:
        """Does what is due once `count` more steps are taken."""
        self.step += count
        self._save_weights(str(self.step))
        if self.step == self._next_log:
            self._log(scores())
            self._plan()
        if self.finished:
            self._save_weights("end")

    def network(self) -> Network:
        return self._backend.network(self._lane)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            step=self.step,
            last_step=self.step if self.finished else self._last_step,
            seconds=self.seconds,
            trace=self._trace,
            provenance=self._provenance,
            arrays=self._backend.export(self._lane),
            saved_weights=self._saved,
            reached=self._reached,
        )

    def _save_weights(self, label: str) -> None:
        if label in self._labels:
            self._saved[label] = self.network().weights
        elif label in self.config.snapshots.milestones:
            self._saved[str(self.step)] = self.network().weights

    def _log(self, scores: Scores) -> None:
        data = self._backend.data(self._lane)
        point = {
            "train_loss": scores.train_loss,
            "train_acc": scores.train_right / len(data.x_train),
            "test_loss": scores.test_loss,
            "test_acc": scores.test_right / len(data.x_test),
            "weight_norm": scores.weight_norm,
            "grad_norm": scores.grad_norm,
        }
        if self._measures:
            network = self.network()
            point |= sorted(item for measure in self._measures for item in measure(network).items())
        self._trace["step"].append(self.step)
        for key, value in point.items():
            self._trace.setdefault(key, []).append(rounded(float(value)))
        for name, milestone in self._milestones.items():
            if self._reached[name] is None and milestone.is_met(self._trace[milestone.column][-1]):
                self._reached[name] = self.step
                self._save_weights(name)
