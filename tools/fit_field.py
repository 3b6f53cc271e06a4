"""Fits the field predictor and the forecaster to the corpus, scores them, and ships them.

Usage: python -m tools.fit_field

Each fit chooses its own kernel by an inner cross-validation, so the scores here are nested.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from groklab.report.breakdown import forecast_table, part_table
from groklab.report.scores import rivals_table
from groklab.runs.markup import markdown_table
from groklab.runs.store import Store
from groklab.studies.held_out.cuts import Cutter
from groklab.studies.held_out.field_settings import USUAL_TASKS
from groklab.theories.fitting.cases import Case, cases_of, with_families_merged
from groklab.theories.fitting.domain import fitted_domain
from groklab.theories.fitting.likelihood import predictor_of
from groklab.theories.fitting.reading import read_cases
from groklab.theories.learned.field import FIELD, FieldFit, folds_of
from groklab.theories.learned.forecaster_fitting import fit_forecaster
from groklab.theories.registry import find_theory
from groklab.theories.scoring.breakdown import breakdown, forecast_scores
from groklab.theories.scoring.scores import Answered, answer, coverage, score
from groklab.theories.scoring.validation import measured_noise
from tools.grow_corpus import STORE, earlier_cases
from tools.ship_theories import ship

THEORIES = (FIELD.name, "cycle3-law", "best-clock", "best-constant")
FOLDS = 4


def cross_validated(cases: Sequence[Case], scored: set[str]) -> dict[str, list[Answered]]:
    """Each theory's answers for the runs in `scored`, from fits without their fold."""
    found: dict[str, list[Answered]] = {name: [] for name in THEORIES}
    folds = dict(zip(cases, folds_of(cases, FOLDS, "outer"), strict=True))
    for fold in range(FOLDS):
        others = [case for case in cases if folds[case] != fold]
        own = [case for case in cases if folds[case] == fold and case.run.id in scored]
        for theory in map(find_theory, THEORIES):
            fit = predictor_of(theory).fitted(theory, read_cases(theory, others))
            answers = [answer(theory, fit, reading) for reading in read_cases(theory, own)]
            if isinstance(fit, FieldFit):
                cutter = Cutter(fit_forecaster(others), fit)
                answers = [(c, replace(a, cuts=cutter.cuts(c))) for c, a in answers]
            found[theory.name] += answers
    return found


def scores_of(answers: Sequence[Answered], noise: Any, name: str) -> dict[str, Any]:
    covered = {"interval_coverage": coverage(a for _, a in answers)}
    return {"theory": name, "tier": "config"} | score(answers, noise) | covered


def print_scores(answered: dict[str, list[Answered]], noise: Any) -> None:
    tables = [
        rivals_table(
            [
                scores_of([a for a in own if (a[0].family in USUAL_TASKS) == usual], noise, name)
                for name, own in answered.items()
            ]
        )
        for usual in (True, False)
    ]
    tables += map(part_table, breakdown(answered, FIELD.name, noise).values())
    tables.append(forecast_table(forecast_scores([a for _, a in answered[FIELD.name]])))
    print(*map(markdown_table, tables), sep="\n\n")


def shipped_from(cases: Sequence[Case], validated: Sequence[Answered]) -> dict[str, Any]:
    noise, readings = measured_noise(cases), read_cases(FIELD, cases)
    fit = FieldFit.fitted(FIELD, readings)
    forecasts = forecast_scores([a for _, a in validated])
    entry = {
        "theory": FIELD.name,
        "tier": FIELD.tier,
        "formula": FIELD.formula,
        "fit": asdict(fit),
        "interval": None,
        "in_sample": score([answer(FIELD, fit, reading) for reading in readings], noise),
        "held_out": {"study": None} | scores_of(validated, noise, FIELD.name),
    }
    return {
        "study": None,
        "defaults": {FIELD.tier: FIELD.name},
        "theories": [entry],
        "domain": fitted_domain(FIELD, cases),
        "forecaster": asdict(fit_forecaster(cases)),
        "forecast_scores": {name: {"study": None} | own for name, own in forecasts.items()},
    }


if __name__ == "__main__":
    field = cases_of(Store(STORE).runs())
    corpus = with_families_merged([*earlier_cases(), *field])
    answered = cross_validated(corpus, {case.run.id for case in field})
    print_scores(answered, measured_noise(corpus))
    ship(shipped_from(corpus, answered[FIELD.name]))
