"""Fits the forecaster to runs that are cut at fixed steps."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from groklab.runs.run import columns_of
from groklab.theories.fitting.cases import Case
from groklab.theories.fitting.reading import read_cases
from groklab.theories.learned.cure_fitting import Cases, fit_cure_model
from groklab.theories.learned.curve_features import Features, curves_until
from groklab.theories.learned.field import FIELD, FOLDS, FieldFit, folds_of, weights_of
from groklab.theories.learned.forecaster import (
    FIRST_CUT,
    KINDS,
    Expected,
    Forecaster,
    Groups,
    Kind,
    cut_steps,
    expected_of,
    flattened,
    seen_of,
)

LEAST_LEFT = -0.8  # in decades. Just how near a near jump is would otherwise dominate the fit
USUAL_SHOWINGS, USUAL_SIZE = 4, 43  # for the operation of a group, which is what most users train


def _expected_out_of_fold(cases: Sequence[Case]) -> Iterator[tuple[Case, Expected | None]]:
    """Or the forecaster would trust the config more than a new run deserves."""
    readings, folds = read_cases(FIELD, cases), folds_of(cases, FOLDS)
    for held in sorted(set(folds)):
        others = [r for r, fold in zip(readings, folds, strict=True) if fold != held]
        fit = FieldFit.fitted(FIELD, others)
        own = (case for case, fold in zip(cases, folds, strict=True) if fold == held)
        yield from ((case, expected_of(fit, case.inputs)) for case in own)


class _Cut(NamedTuple):
    groups: Groups
    showings: int  # how often it enters the fit, each time with other groups hidden
    log_left: float
    log_given: float
    ended: bool
    weight: float
    fold: int


def _showings(case: Case) -> int:
    """A curve alone does not tell its task, so the mix that it is fitted to should be users'."""
    if case.inputs.structure.group_likeness < 0.999 or case.inputs.task.positions != 2:
        return 1
    return USUAL_SHOWINGS * (2 if case.inputs.task.tokens >= USUAL_SIZE else 1)


def _cuts(cases: Sequence[Case]) -> Iterator[_Cut]:
    cases = [c for c in cases if c.run.t_gen is not None or c.run.status != "diverged"]
    configs = dict(_expected_out_of_fold(cases))
    for case, weight, fold in zip(cases, weights_of(cases), folds_of(cases, FOLDS), strict=True):
        run, trace = case.run, columns_of(case.run)
        ends = np.array([run.t_gen or run.steps, max(case.budget, run.steps)])
        for step in cut_steps(ends[0], first=FIRST_CUT):
            if "test_acc" in (curves := curves_until(trace, step)):
                _, at, groups = seen_of(curves, run.settings, configs[case])
                left, given = np.log10(ends / at - 1).clip(LEAST_LEFT)
                yield _Cut(
                    groups, _showings(case), left, given, run.t_gen is not None, weight, fold
                )


def _means(cuts: Sequence[_Cut]) -> Groups:
    names = dict.fromkeys(name for cut in cuts for name in cut.groups)
    tables = {n: pd.DataFrame([c.groups[n] for c in cuts if n in c.groups]) for n in names}
    return {name: table.mean().round(4).to_dict() for name, table in tables.items()}  # type: ignore[misc]


def _fitted(kind: Kind, cuts: Sequence[_Cut], blanks: Groups) -> dict[str, Any]:
    def shown(cut: _Cut) -> Features:
        groups = {n: g for n, g in cut.groups.items() if random.rand() < kind.shown.get(n, 0)}
        return flattened(groups, blanks, kind)

    random, showings = np.random.RandomState(0), [c for c in cuts for _ in range(c.showings)]
    rows = list(map(shown, showings))
    features = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    outcomes = (np.array(column) for column in zip(*(cut[2:] for cut in showings), strict=True))
    return asdict(fit_cure_model(Cases(features, *outcomes), kind.search))


def fit_forecaster(cases: Sequence[Case]) -> Forecaster:
    cuts = list(_cuts(cases))
    own = {"config": [cut for cut in cuts if "config" in cut.groups], "curve": cuts}
    blanks = _means(cuts)
    models = {name: _fitted(KINDS[name], own[name], blanks) for name in KINDS}
    left = np.median([cut.log_left for cut in cuts if cut.ended])
    return Forecaster(models, blanks, usual_multiple=round(float(1 + 10**left), 2))
