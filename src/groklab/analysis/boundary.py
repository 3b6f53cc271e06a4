"""Where along a range half of the seeds generalise, and where to run next to learn that.

Places run from 0 to 1. Each seed has its own boundary, normally spread around the common one.
The interval rests on which runs generalised, so it holds whether t_gen climbs smoothly to the
budget or not. The times only steer the search.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from groklab.analysis.censored import ABOVE, EXACT, fit_line
from groklab.tasks.dataset import Array

LEVEL = 0.95
PLACES = np.linspace(0, 1, 481)
SPREADS = np.geomspace(0.01, 0.3, 12)  # between seeds, each as likely as the others
LAPSE = 0.005  # the chance of a run that goes against its place, however far from the boundary
NEAREST = 6  # runs through whose times a line is drawn
TRUSTED = (0.3, 0.7)  # the quantiles between which that line may place the next run


class Trial(NamedTuple):
    place: float
    seed: int
    t_gen: float | None
    budget: int


class Belief:
    """The posterior over the boundary's place, and over which side of it generalises."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        from scipy.special import ndtr

        self._trials, seeds = trials, Counter(trial.seed for trial in trials)
        logs = np.zeros((2, len(SPREADS), len(PLACES)))
        for trial in trials:
            above = LAPSE + (1 - 2 * LAPSE) * ndtr((trial.place - PLACES) / SPREADS[:, None])
            chances = [1 - above, above] if trial.t_gen is None else [above, 1 - above]
            logs += np.log(chances) / seeds[trial.seed]  # one seed's runs share their luck
        mass = np.exp(logs - logs.max()).sum(axis=1)
        self.generalises_above = bool(mass[0].sum() >= mass[1].sum())
        self._shares = (mass.sum(axis=0).cumsum() - mass.sum(axis=0) / 2) / mass.sum()

    def quantiles(self, shares: Sequence[float] | Array) -> Array:
        return np.interp(shares, self._shares, PLACES)

    @property
    def estimate(self) -> float:
        return float(self.quantiles([0.5])[0])

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self.quantiles([(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        return float(low), float(high)

    def next_places(self, count: int) -> Array:
        """Spread over the likely places, around where the times point."""
        crossing = self._crossing()
        share = 0.5 if crossing is None else np.interp(crossing, PLACES, self._shares)
        centre = float(np.clip(share, *TRUSTED))
        evenly = (np.arange(count) + 1) / (count + 1)
        return self.quantiles(np.interp(evenly, [0, 0.5, 1], [0, centre, 1]))

    def _crossing(self) -> float | None:
        """Where a censored line through the nearest runs' log t_gen meets the budget."""
        nearest = sorted(self._trials, key=lambda t: abs(t.place - self.estimate))[:NEAREST]
        x = np.array([trial.place for trial in nearest])
        y = np.log([max(1, t.budget if t.t_gen is None else t.t_gen) / t.budget for t in nearest])
        line = fit_line(x, y, np.array([ABOVE if t.t_gen is None else EXACT for t in nearest]))
        falls_inward = line.slope < 0 if self.generalises_above else line.slope > 0
        return -line.intercept / line.slope if falls_inward else None
