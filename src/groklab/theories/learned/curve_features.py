"""The numbers that the forecaster reads off the start of a curve.

All are read at shares of the steps so far, so they hardly depend on how often a run logs. They
come in groups, any of which a log may lack.
"""

from collections.abc import Callable, Mapping
from math import log10

import numpy as np

from groklab.runs.trace import Curve, Trace, logged

Features = dict[str, float]

SHARES = (1, 0.84, 0.71, 0.5, 0.25)
FITTED = 0.95  # the training accuracy that counts as a fit


def _levels(curve: Curve, at: float) -> np.ndarray:
    return np.interp(np.multiply(SHARES, at), *curve)


def _changes(name: str, levels: np.ndarray) -> Features:
    """Per doubling of the steps, over each stretch. Squashed, since a spike can be any size."""
    slopes = np.diff(levels) / np.diff(np.log2(SHARES))
    return {f"{name}_slope{n}": float(np.arcsinh(10 * slope)) for n, slope in enumerate(slopes)}


def _since(step: float, at: float) -> float:
    return min(log10(at / max(step, 1)), 2.5)


def _test_accuracy(curve: Curve, at: float) -> Features:
    levels, values = _levels(curve, at), curve[1]
    odds = np.log10((levels + 0.01) / (1.01 - levels))
    return {
        "test_acc": levels[0],
        "test_odds": odds[0],
        "test_floor": log10(levels[0] + 0.001),  # the first stirrings, where chance is 1%
        "test_floor_rise": log10((levels[0] + 0.001) / (levels[3] + 0.001)),
        "early_test_odds": odds[-1],
        "test_acc_from_best": (values.max() - levels[0]) ** 0.5,
        "test_acc_from_worst": (levels[0] - values.min()) ** 0.5,
        **_changes("test_odds", odds),
    }


def _train_accuracy(curve: Curve, at: float) -> Features:
    (steps, values), levels = curve, _levels(curve, at)

    def since_reaching(accuracy: float) -> float:
        return _since(steps[values >= accuracy][0], at) if values.max() >= accuracy else -0.3

    return {
        "train_acc": levels[0],
        "train_odds": log10((levels[0] + 0.01) / (1.01 - levels[0])),
        "train_acc_at_half": levels[3],
        "train_acc_from_best": (values.max() - levels[:4].min()) ** 0.5,
        "since_half_fitted": since_reaching(0.5),
        "since_fitted": since_reaching(FITTED),
    }


def _rise_and_fall(name: str, curve: Curve, at: float) -> Features:
    steps, logs = curve[0], np.log10(np.maximum(curve[1], 1e-3))
    levels = _levels((steps, logs), at)
    return {
        f"{name}_from_peak": max(logs.max() - levels[0], 0) ** 0.5,
        f"{name}_from_least": max(levels[0] - logs.min(), 0) ** 0.5,
        f"since_{name}_peak": _since(steps[logs.argmax()], at),
        **_changes(name, levels),
    }


def _test_loss(curve: Curve, at: float) -> Features:
    level = log10(max(_levels(curve, at)[0], 1e-3))
    return {"test_loss": max(level, -1), **_rise_and_fall("test_loss", curve, at)}


def _train_loss(curve: Curve, at: float) -> Features:
    levels = _levels((curve[0], np.log10(np.maximum(curve[1], 1e-7))), at)
    return {"train_loss": levels[0], "train_loss_fall": float(np.tanh(levels[3] - levels[0]))}


READERS: Mapping[str, Callable[[Curve, float], Features]] = {
    "test_acc": _test_accuracy,
    "train_acc": _train_accuracy,
    "test_loss": _test_loss,
    "train_loss": _train_loss,
    "weight_norm": lambda curve, at: _rise_and_fall("norm", curve, at),
}


def curves_until(trace: Trace, at: float) -> dict[str, Curve]:
    """The columns that have two points by then, the last of them not long before."""
    found = {}
    for column in READERS:
        steps, values = logged(trace, column)
        kept = (steps <= at) & np.isfinite(values)
        if kept.sum() > 1 and steps[kept][-1] >= at / 2:
            found[column] = steps[kept], values[kept]
    return found


def curve_features(curves: Mapping[str, Curve]) -> dict[str, Features]:
    """By column, as of the last test accuracy."""
    at = float(curves["test_acc"][0][-1])
    return {column: READERS[column](curve, at) for column, curve in curves.items()}
