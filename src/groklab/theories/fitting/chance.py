"""The chance that a run generalises within a budget: fitting its odds, and checking them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groklab.tasks.measures import Floats

BUDGET_SHARES = (0.1, 0.3, 1.0)  # a run's outcome is known for any part of its own budget
RIDGE = 0.05  # keeps the odds finite where a term separates the outcomes
BINS = 5


def sigmoid(log_odds: float) -> float:
    return (1 + math.tanh(log_odds / 2)) / 2


def normal_below(z: float) -> float:
    return math.erfc(-z / math.sqrt(2)) / 2


def fit_odds(terms: Floats, on_time: Floats, generalised: NDArray[np.bool_]) -> Floats:
    """The most likely weights, if a run generalises with chance sigmoid(terms·weights)·on_time."""
    from scipy import optimize, special

    def cost_and_gradient(weights: Floats) -> tuple[float, Floats]:
        log_odds = terms @ weights
        ever = special.expit(log_odds)
        missed = np.maximum(1 - ever * on_time, 1e-12)
        cost = -np.where(generalised, special.log_expit(log_odds), np.log(missed)).sum()
        pull = (1 - ever) * np.where(generalised, -1, ever * on_time / missed)
        return cost + RIDGE * weights @ weights / 2, pull @ terms + RIDGE * weights

    return optimize.minimize(cost_and_gradient, np.zeros(terms.shape[1]), jac=True).x


def calibration(forecasts: Sequence[tuple[float, bool]]) -> dict[str, Any] | None:
    """From (chance, outcome) pairs: the Brier score, and how often each range came true."""
    if not forecasts:
        return None
    chances, outcomes = np.array(forecasts, float).T
    ranges = np.minimum(chances * BINS, BINS - 1).astype(int)
    return {
        "brier": round(float(np.mean((chances - outcomes) ** 2)), 4),
        "brier_of_base_rate": round(float(outcomes.var()), 4),
        "bins": [
            {
                "n": int(inside.sum()),
                "predicted": round(float(chances[inside].mean()), 4),
                "observed": round(float(outcomes[inside].mean()), 4),
            }
            for inside in (ranges == number for number in np.unique(ranges))
        ],
    }
