"""The baselines at their strongest: with the constant that scores best on the fitted runs.

A likelihood's constant is pulled late by runs that never generalise, and early by quick ones.
"""

from collections.abc import Sequence
from dataclasses import asdict
from math import log10
from typing import Any, Self

import numpy as np

from groklab.theories.candidates import baselines
from groklab.theories.fitting.likelihood import Fit, fit_theory, usable
from groklab.theories.fitting.reading import Reading
from groklab.theories.predictor import LearnedTheory
from groklab.theories.scoring.scores import MAIN_TOLERANCE
from groklab.theories.theory import Theory, linear


def _fullest_window(values: Sequence[float]) -> float:
    """The value that has the most others within the tolerance."""
    ordered = np.sort(values)
    ends = np.searchsorted(ordered, ordered + 2 * MAIN_TOLERANCE)
    first = np.argmax(ends - np.arange(len(ordered)))
    return round(float(ordered[first] + ordered[ends[first] - 1]) / 2, 6)


class MostHits(Fit):
    @classmethod
    def fitted(cls, theory: Theory, readings: Sequence[Reading]) -> Self:
        exact = [
            log10(max(t_gen, 1)) - linear(reading.terms or {}, {"log_A": 0})
            for reading in usable(readings)
            if (t_gen := reading.case.run.t_gen) is not None
        ]
        fit: dict[str, Any] = asdict(fit_theory(theory, readings))
        if exact:
            fit["constants"] = {"log_A": _fullest_window(exact)}
        return cls(**fit)


THEORIES = [
    LearnedTheory(
        name=f"best-{plain.name}",
        formula=plain.formula,
        source="A baseline, with the A that puts the most fitted runs within a factor of two.",
        terms=plain.terms,
        constants=plain.constants,
        law=linear,
        predictor=MostHits,
    )
    for plain in baselines.THEORIES
    if plain.constants.keys() == {"log_A"}
]
