"""A straight line with normal errors, through points of which some are only bounds."""

import math
from typing import NamedTuple

import numpy as np

from groklab.tasks.dataset import Array

ABOVE, EXACT, BELOW = 1, 0, -1  # where the true y lies, beside the one given


class Line(NamedTuple):
    slope: float = math.nan
    standard_error: float = math.nan
    intercept: float = math.nan

    def at(self, x: Array, *, is_log: bool) -> Array:
        """With `is_log`, the line is through the logarithms of x and y."""
        y = self.intercept + self.slope * (np.log(x) if is_log else x)
        return np.exp(y) if is_log else y


def fit_line(x: Array, y: Array, side: Array) -> Line:
    """By maximum likelihood, which with no bounds is least squares.

    It needs three exact points, at two values of x or more.
    """
    from scipy import optimize, special, stats

    exact = side == EXACT
    if exact.sum() < 3 or np.ptp(x[exact]) == 0:
        return Line()
    if np.ptp(y) == 0 and exact.all():
        return Line(0.0, 0.0, float(y[0]))
    if exact.all():
        fit = stats.linregress(x, y)
        return Line(float(fit.slope), float(fit.stderr), float(fit.intercept))

    # In Olsen's parameters (intercept, slope and 1, each over the spread) the problem is convex.
    x_scale, y_scale = x.std(), y.std() or 1
    terms = np.column_stack([np.ones(len(x)), (x - x.mean()) / x_scale, (y.mean() - y) / y_scale])
    points, bounds = terms[exact], terms[~exact] * side[~exact, None]
    last = np.eye(3)[2]

    def cost(at: Array) -> float:
        if at[2] <= 0:
            return math.inf
        squares = np.square(points @ at).sum() / 2
        return float(squares - len(points) * np.log(at[2]) - special.log_ndtr(bounds @ at).sum())

    def hazards(at: Array) -> Array:
        return np.asarray(math.sqrt(2 / math.pi) / special.erfcx(-bounds @ at / math.sqrt(2)))

    def gradient(at: Array) -> Array:
        return np.asarray(
            points.T @ (points @ at) - len(points) * last / at[2] - hazards(at) @ bounds
        )

    def hessian(at: Array) -> Array:
        weights = hazards(at) * (hazards(at) + bounds @ at)
        spread = len(points) * np.diag(last) / at[2] ** 2
        return np.asarray(points.T @ points + spread + (bounds.T * weights) @ bounds)

    options = {"gtol": 1e-10, "maxiter": 100}
    at = optimize.minimize(cost, last, (), "trust-exact", gradient, hessian, options=options).x  # type: ignore[call-overload]
    slope, unit = at[1] / at[2], y_scale / x_scale
    change = np.array([0, 1, -slope]) / at[2]
    error = math.sqrt(max(0, change @ np.linalg.pinv(hessian(at)) @ change))
    intercept = y.mean() + y_scale * at[0] / at[2] - slope * unit * x.mean()
    return Line(float(slope * unit), float(error * unit), float(intercept))
