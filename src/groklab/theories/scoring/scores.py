"""Scores predictions against runs. Errors are in dex: log10(predicted / observed)."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from groklab.errors import Refusal
from groklab.runs.run import IMPORTED
from groklab.theories.fitting.cases import Case
from groklab.theories.fitting.chance import BUDGET_SHARES, calibration
from groklab.theories.fitting.reading import Reading
from groklab.theories.predictor import Outlook, Predictor
from groklab.theories.scoring.noise import Noise
from groklab.theories.theory import Theory

LADDER = (0.15, 0.30, 0.50)
MAIN_TOLERANCE = 0.30
RESAMPLES = 2000


@dataclass(frozen=True)
class Answer:
    """A prediction beside what happened. Without a number or a refusal, it is counted apart."""

    predicted: float | None
    refused: bool
    t_gen: float | None
    steps: float
    diverged: bool = False  # and so not censored: more steps would not have helped
    chances: Sequence[float] | None = None  # of generalising within BUDGET_SHARES of its budget
    interval: Sequence[float] | None = None  # in dex around the prediction
    critical_fraction: float | None = None
    cuts: Sequence["Cut"] = ()  # forecasts from its curve, if the study froze a forecaster

    @property
    def covered(self) -> bool | None:
        if self.error is None or not self.interval:
            return None
        return self.interval[0] <= -self.error <= self.interval[1]

    @property
    def error(self) -> float | None:
        if self.predicted is None or self.t_gen is None:
            return None
        return math.log10(self.predicted / max(self.t_gen, 1))

    def hit(self, tolerance: float, form: str) -> bool | None:
        """Whether it counts as right in this form of the score, or None if it does not count."""
        generalised = self.t_gen is not None
        if self.refused:
            return {"overall": not generalised, "strict": False if generalised else None}.get(form)
        if self.predicted is None:
            return None
        if self.error is not None:
            return abs(self.error) <= tolerance
        past_budget = self.predicted > self.steps and not self.diverged
        return past_budget if form in ("pooled", "overall") else None


class Cut(NamedTuple):
    """The forecasts from one step of a run, by what each was shown."""

    at: int
    answers: Mapping[str, Answer]


FORMS = {
    "generalised": "runs that generalised and got a number",
    "strict": "runs that generalised, with a refusal as a miss",
    "pooled": "runs that got a number; a censored one is right if the number is past its budget",
    "overall": "all runs: as pooled, and a refusal is right if the run did not generalise",
}

Answered = tuple[Case, Answer]


def answer_of(case: Case, predicted: float | None, refused: bool, **more: Any) -> Answered:
    run = case.run
    return case, Answer(predicted, refused, run.t_gen, run.steps, run.status == "diverged", **more)


def details_of(outlook: Outlook, budget: int) -> dict[str, Any]:
    """An Answer's fields beside the step."""
    chance = outlook.chance
    chances = [round(chance(share * budget), 4) for share in BUDGET_SHARES] if chance else None
    own = {"interval": outlook.interval, "critical_fraction": outlook.critical_fraction}
    return {"chances": chances, **own}


def answer(theory: Theory, fit: Predictor, reading: Reading) -> Answered:
    case, terms = reading.case, reading.terms
    if terms is None:
        return answer_of(case, None, reading.refused is not None)
    try:
        outlook = fit.outlook(theory, terms, case.inputs)
        return answer_of(case, outlook.t_gen, False, **details_of(outlook, case.budget))
    except Refusal:
        return answer_of(case, None, True)


def coverage(answers: Iterable[Answer]) -> float | None:
    inside = [a.covered for a in answers if a.covered is not None]
    return sum(inside) / len(inside) if inside else None


def hit_share(answers: Iterable[Answer], tolerance: float, form: str) -> float | None:
    hits = [hit for a in answers if (hit := a.hit(tolerance, form)) is not None]
    return sum(hits) / len(hits) if hits else None


def share(answers: Sequence[Answered], tolerance: float, form: str) -> float | None:
    return hit_share((a for _, a in answers), tolerance, form)


def _bootstrap(
    groups: Iterable[Sequence[Answered]], tolerance: float, form: str
) -> list[float] | None:
    """A 95% interval. Whole groups are resampled, because their runs succeed or fail together."""
    cells = [[a.hit(tolerance, form) for _, a in group] for group in groups]
    tallies = np.array([(hits.count(True), len(hits) - hits.count(None)) for hits in cells])
    tallies = tallies[tallies[:, 1] > 0] if cells else tallies
    if len(tallies) < 2:
        return None
    drawn = np.random.RandomState(0).randint(len(tallies), size=(RESAMPLES, len(tallies)))
    shares = tallies[drawn, 0].sum(axis=1) / tallies[drawn, 1].sum(axis=1)
    return [round(float(end), 4) for end in np.quantile(shares, [0.025, 0.975])]


def _cell(case: Case) -> Hashable:
    return case.cell


def family_of(case: Case) -> str:
    return case.family


def grouped(answers: Sequence[Answered], key: Callable[[Case], Any]) -> dict[Any, list[Answered]]:
    groups: dict[Any, list[Answered]] = {}
    for answered in answers:
        groups.setdefault(key(answered[0]), []).append(answered)
    return groups


def errors_of(answers: Sequence[Answered]) -> list[float]:
    return [a.error for _, a in answers if a.error is not None]


def _family_row(name: str, answers: Sequence[Answered]) -> dict[str, Any]:
    errors = errors_of(answers)
    return {
        "family": name,
        "n": len(answers),
        "n_scored": len(errors),
        "median_error": round(median(errors), 4) if errors else None,
        "within": share(answers, MAIN_TOLERANCE, "generalised"),
    }


def score(
    answers: Sequence[Answered], noise: Noise | None, ladder: Sequence[float] = LADDER
) -> dict[str, Any]:
    """`noise` gives the ceiling, which binds only a theory that sees nothing but the config."""
    attention = [case.inputs.has_attention for case, a in answers if a.error is not None]
    cells, families = grouped(answers, _cell), grouped(answers, family_of)
    forecasts = [
        (chance, a.t_gen is not None and a.t_gen <= part * case.budget)
        for case, a in answers
        for part, chance in zip(BUDGET_SHARES, a.chances or (), strict=False)
    ]
    rungs = [
        {"tolerance": tolerance}
        | {form: share(answers, tolerance, form) for form in FORMS}
        | {
            f"{form}_interval": _bootstrap(cells.values(), tolerance, form)
            for form in ("generalised", "pooled")
        }
        | {"family_interval": _bootstrap(families.values(), tolerance, "strict")}
        | {"ceiling": noise.ceiling(tolerance, attention) if noise and attention else None}
        for tolerance in ladder
    ]
    return {
        "n": len(answers),
        "n_scored": len(attention),
        "n_censored": sum(
            a.predicted is not None and a.t_gen is None and not a.diverged for _, a in answers
        ),
        "n_refused": sum(a.refused for _, a in answers),
        "n_refused_rightly": sum(a.refused and a.t_gen is None for _, a in answers),
        "n_apart": sum(a.predicted is None and not a.refused for _, a in answers),
        "n_imported": sum(case.run.engine == IMPORTED for case, _ in answers),
        "ladder": rungs,
        "families": [_family_row(*item) for item in sorted(families.items())],
        "calibration": calibration(forecasts),
    }


def main_rung(scored: dict[str, Any]) -> dict[str, Any]:
    rungs: list[dict[str, Any]] = scored["ladder"]
    return min(rungs, key=lambda rung: abs(rung["tolerance"] - MAIN_TOLERANCE))
