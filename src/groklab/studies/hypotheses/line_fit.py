"""The statistics that fit lines, in which a censored run is a bound."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from groklab.analysis.censored import ABOVE, BELOW, EXACT, fit_line
from groklab.errors import InputError
from groklab.studies.hypotheses.formulas import compile_formula, names_in
from groklab.studies.hypotheses.measurement import Formula, Measurement, TomlTable, values_of
from groklab.studies.hypotheses.quantities import QUANTITIES, Quantities
from groklab.tasks.dataset import Array


def bounded_values(formula: str, runs: Sequence[Quantities]) -> tuple[Array, Array]:
    """Each run's value, and the side of it on which the true one lies.

    A run that ran out of steps reaches its missing milestones later, which bounds a formula of one.
    """
    evaluate = compile_formula(formula, QUANTITIES)
    milestones = names_in(formula, QUANTITIES) & {"t_mem", "t_gen"}

    def if_reached(run: Quantities, milestone: str, step: float) -> float:
        return evaluate(lambda name: step if name == milestone else run(name))

    values, sides = values_of(formula, runs), np.full(len(runs), EXACT)
    for i, each in enumerate(runs):
        missed = [name for name in milestones if math.isnan(each(name))]
        if np.isnan(values[i]) and len(missed) == 1 and each.run and each.run.status != "diverged":
            bound, later = (if_reached(each, missed[0], each.run.steps * k) for k in (1, 2))
            if abs(later - bound) > 0:
                values[i], sides[i] = bound, ABOVE if later > bound else BELOW
    return values, sides


class LineFit(TomlTable):
    """A line through the runs' values or their logarithms, in which censored runs are bounds."""

    kind: Literal["loglog_slope", "regression"]
    x: Formula
    y: Formula
    censored: Literal["bound", "drop"] | None = None
    _unless_stated: str = PrivateAttr("bound")

    figures: ClassVar = ("slope", "standard_error", "intercept", "r2", "spearman")

    @model_validator(mode="after")
    def _keeps_to_its_lock(self, info: ValidationInfo) -> Self:
        self._unless_stated = (info.context or {}).get("censored", "bound")
        return self

    @property
    def bounds_censored_runs(self) -> bool:
        return (self.censored or self._unless_stated) == "bound"

    def describe(self) -> str:
        log = "log " if self.kind == "loglog_slope" else ""
        return f"{log}{self.y} against {log}{self.x}"

    def measure(self, runs: Sequence[Quantities]) -> Measurement:
        from scipy import stats

        values, sides = bounded_values(self.y, runs)
        if not self.bounds_censored_runs:
            values, sides = np.where(sides, np.nan, values), 0 * sides
        per_run = {"x": values_of(self.x, runs), "y": values}
        points = np.array([per_run["x"], per_run["y"]])
        if self.kind == "loglog_slope":
            points = np.log(np.where(points > 0, points, np.nan))
        defined = np.isfinite(points).all(axis=0)
        line = fit_line(points[0, defined], points[1, defined], sides[defined])
        agreement: list[Any] = [math.nan] * 2
        x, y = points[:, defined & (sides == EXACT)]
        if math.isfinite(line.slope) and np.ptp(y) > 0:  # a flat line has no correlation
            agreement = [stats.linregress(x, y).rvalue ** 2, stats.spearmanr(x, y)[0]]
        figures = dict(zip(self.figures, map(float, (*line, *agreement)), strict=True))
        per_run |= {"side": sides} if sides.any() else {}
        exact = dict.fromkeys(("r2", "spearman"), defined & (sides == EXACT))
        return Measurement(figures, defined, per_run, resting_on=exact)


class SlopeChange(TomlTable):
    """The slope of the runs from x = `at` upwards, less that of the others. A convex y gains."""

    kind: Literal["slope_change"]
    x: Formula
    y: Formula
    at: float

    figures: ClassVar = ("change", "standard_error", "slope_below", "slope_above")

    def describe(self) -> str:
        return f"the slope of {self.y} against {self.x}, from below {self.at:g} to above"

    def measure(self, runs: Sequence[Quantities]) -> Measurement:
        x, (y, sides) = values_of(self.x, runs), bounded_values(self.y, runs)
        halves = x < self.at, x >= self.at
        is_planned = runs[0].run is None and np.isfinite(x).all()
        if is_planned and any(half.sum() < 3 or not np.ptp(x[half]) for half in halves):
            raise InputError(
                f"each side of at = {self.at:g} needs three runs or more, "
                f"with different values of {self.x}."
            )
        defined = np.isfinite(x) & np.isfinite(y)
        below, above = (fit_line(*(v[defined & half] for v in (x, y, sides))) for half in halves)
        error = math.hypot(below.standard_error, above.standard_error)
        found = above.slope - below.slope, error, below.slope, above.slope
        figures = dict(zip(self.figures, map(float, found), strict=True))
        return Measurement(figures, defined, {"x": x, "y": y, "side": sides})
