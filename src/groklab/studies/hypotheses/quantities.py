"""The numbers that a hypothesis can ask of one run. NaN means undefined."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from groklab.config.keys import KEYS, OPTIONS, PossibleNames, Settings
from groklab.parsing.expressions import QUOTE
from groklab.runs.run import Run, columns_of, traces_of
from groklab.runs.trace import Curve, logged
from groklab.theories.scoring.scores import Answer

Answers = Mapping[str | None, Answer]
"""By the name of the frozen theory. None stands for the study's own."""

_DECAY = "optimizer.weight_decay"


def _decay_rate(run: Run) -> float:
    """How fast the log of the norm would fall if weight decay were all that moved it."""
    return float(run.settings.get("optimizer.lr", 0) * run.settings.get(_DECAY, 0))


def _window(run: Run, start: int | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The steps and log norms from `start` to t_gen, if there is such a stretch under decay."""
    if start is None or run.t_gen is None or start >= run.t_gen or not _decay_rate(run):
        return None
    steps, norms = logged(columns_of(run), "weight_norm")
    inside = (steps >= start) & (steps <= run.t_gen)
    return (steps[inside], np.log(norms[inside])) if inside.sum() > 1 else None


def decay_ratio(milestone: str, run: Run) -> float:
    """The fitted rate at which the log norm falls up to t_gen, over lr·decay."""
    window = _window(run, getattr(run, milestone))
    if window is None:
        return math.nan
    steps, log_norms = window
    # Weighting a point by the time that it stands for makes the fit independent of the log grid.
    slope = np.polyfit(steps, log_norms, 1, w=np.sqrt(np.gradient(steps)))[0]
    return float(-slope / _decay_rate(run))


def budget_ratio(milestone: str, run: Run) -> float:
    """The time that decay alone would take to bring the norm to w_gen, over the time it took."""
    window = _window(run, getattr(run, milestone))
    if window is None:
        return math.nan
    steps, log_norms = window
    return float((log_norms[0] - log_norms[-1]) / _decay_rate(run) / (steps[-1] - steps[0]))


def _generalised(run: Run) -> float:
    cut_short = run.t_gen is None and run.status == "diverged"
    return math.nan if cut_short else float(run.t_gen is not None)


def _final(key: str, run: Run) -> float:
    values = logged(columns_of(run), key)[1]
    return float(values[-1]) if len(values) else math.nan


def _curve(run: Run, column: str) -> Curve | None:
    for name, trace in traces_of(run).items():
        if name.lower() == column.lower() and len((curve := logged(trace, name))[0]):
            return curve
    return None


_MILESTONES = ("t_mem", "t_gen", "t_peak", "w_0", "w_mem", "w_peak", "w_gen", "w_final", "steps")
_DERIVED: dict[str, Callable[[Run], float]] = {
    "generalised": _generalised,
    "best_test_acc": lambda run: max(logged(columns_of(run), "test_acc")[1], default=math.nan),
    "final_test_acc": partial(_final, "test_acc"),
    "final_train_acc": partial(_final, "train_acc"),
    "best_test_loss": lambda run: min(logged(columns_of(run), "test_loss")[1], default=math.nan),
    "final_test_loss": partial(_final, "test_loss"),
    "final_train_loss": partial(_final, "train_loss"),
    "decay_ratio_from_mem": partial(decay_ratio, "t_mem"),
    "decay_ratio_from_peak": partial(decay_ratio, "t_peak"),
    "budget_ratio_from_mem": partial(budget_ratio, "t_mem"),
    "budget_ratio_from_peak": partial(budget_ratio, "t_peak"),
}
_PREDICTED = {"t_predicted": "predicted", "error": "error", "refused": "refused"}
MEASURED = (*_MILESTONES, *_DERIVED, *_PREDICTED)
QUANTITIES = PossibleNames((*MEASURED, *KEYS))


@dataclass(frozen=True)
class Quantities:
    """Looks up a run's quantities by name. Before it is trained, only its config is defined."""

    settings: Settings
    run: Run | None = None
    answers: Answers = field(default_factory=dict)  # if the run is held out

    def __call__(self, name: str) -> Any:
        value: Any
        if name.startswith(QUOTE):
            value = self.run and _curve(self.run, name.removeprefix(QUOTE))
        elif name in _DERIVED:
            value = self.run and _DERIVED[name](self.run)
        elif name in _PREDICTED:
            value = getattr(self.answers.get(None), _PREDICTED[name], None)
        elif name in _MILESTONES:
            value = getattr(self.run, name, None)
        else:
            # A norm that is not held counts as 0, and a decay that is not changed as itself.
            off = {"intervention.norm": 0, "intervention.decay": self.settings.get(_DECAY)}
            value = (OPTIONS | off | self.settings).get(name)
            value = value.lower() if isinstance(value, str) else value  # as formulas are
        return math.nan if value is None else value
