"""Fits a CureModel: its guesses with scikit-learn, and its distribution with lifelines.

The distribution is fitted to guesses that were made without the case's own fold. Its width and
its odds are then those that hold on cases that the regressions have not seen.
"""

import warnings
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from groklab.errors import InputError
from groklab.tasks.measures import Floats
from groklab.theories.learned.cure_model import (
    Columns,
    CureModel,
    Search,
    covariates,
    distances,
    matern,
    standardised,
)
from groklab.theories.predictor import TooFewRunsError

try:
    from autograd import numpy as anp
    from lifelines.fitters import ParametricRegressionFitter
    from sklearn.linear_model import LogisticRegression, Ridge
except ImportError:
    raise InputError(
        "Fitting this predictor needs scikit-learn and lifelines: install groklab with its `fit` "
        "extra. Predicting needs neither."
    ) from None

MIN_DEVIATION = 0.3  # or a rare feature would set its cases far apart from all others
LINEAR_SCALE = 0.1  # beside the kernel's 1, so that the linear terms are penalised more
MIN_EACH = 20  # cases that ended, and cases that did not


class Cases(NamedTuple):
    features: Columns
    log_times: Floats  # of the event, or else of the last look
    log_given: Floats  # the time that it was allowed
    ended: NDArray[np.bool_]
    weights: Floats
    folds: NDArray[np.int64]


class _Basis:
    """Nyström's features for the kernel, beside the linear terms."""

    def __init__(self, rows: Floats, landmarks: Floats, reach: float) -> None:
        values, vectors = np.linalg.eigh(matern(distances(landmarks, landmarks), reach))
        self._whitening = vectors[:, values > 1e-3] / np.sqrt(values[values > 1e-3])
        kernel = matern(distances(rows, landmarks), reach) @ self._whitening
        self.values = np.column_stack([kernel, LINEAR_SCALE * rows]).astype(np.float32)

    def weights_of(self, fitted: Any) -> list[float]:
        own = fitted.coef_.ravel()[: self.values.shape[1]]
        kernel, linear = np.split(own, [self._whitening.shape[1]])
        weights = np.hstack([self._whitening @ kernel, LINEAR_SCALE * linear, fitted.intercept_])
        return weights.round(5).tolist()  # type: ignore[no-any-return]


def _guesses(learner: Any, x: Any, y: Any, cases: Cases, used: Any, asked: Any) -> Floats:
    """The linear score at each row of `asked`, from a fit to the `used` cases of other folds."""
    found = np.zeros(len(x))
    for held in (cases.folds == fold for fold in np.unique(cases.folds)):
        learner.fit(x[used & ~held], y[used & ~held], cases.weights[used & ~held])
        found[held] = asked[held] @ learner.coef_.ravel() + learner.intercept_
    return found


class _Timing(NamedTuple):
    error: float
    reach: float
    ridge: float
    basis: _Basis
    guesses: Floats


def _best_timing(cases: Cases, rows: Floats, landmarks: Floats, search: Search) -> _Timing:
    def tried(reach: float, ridge: float) -> _Timing:
        x, ended = bases[reach].values, cases.ended
        guesses = _guesses(Ridge(ridge), x, cases.log_times, cases, ended, x)
        error = np.average(abs(guesses - cases.log_times), weights=cases.weights * ended)
        return _Timing(float(error), reach, ridge, bases[reach], guesses)

    bases = {reach: _Basis(rows, landmarks, reach) for reach in search.reaches}
    return min((tried(*pair) for pair in product(bases, search.ridges)), key=lambda t: t.error)


class _LogLogisticCure(ParametricRegressionFitter):  # type: ignore[misc]
    _fitted_parameter_names = ["location", "width", "odds"]

    def _parts(self, weights: Any, times: Any, columns: Any) -> Any:
        location, width, odds = (
            anp.dot(columns[name], weights[name]) for name in self._fitted_parameter_names
        )
        return (anp.log10(times) - location) * anp.exp(-width), width, odds

    def _cumulative_hazard(self, weights: Any, times: Any, columns: Any) -> Any:
        z, _, odds = self._parts(weights, times, columns)
        return anp.logaddexp(0, odds) - anp.logaddexp(0, odds - anp.logaddexp(0, z))

    def _log_hazard(self, weights: Any, times: Any, columns: Any) -> Any:
        z, width, odds = self._parts(weights, times, columns)
        density = z - 2 * anp.logaddexp(0, z) - width - anp.log(times * np.log(10))
        return density - anp.logaddexp(0, -odds) + self._cumulative_hazard(weights, times, columns)


def fit_cure(parts: dict[str, Columns], cases: Cases) -> dict[str, dict[str, float]]:
    table = {f"{part}_{name}": v for part, own in parts.items() for name, v in own.items()}
    table |= {"duration": 10**cases.log_times, "ended": cases.ended, "weight": cases.weights}
    fitter = _LogLogisticCure(penalizer=1e-5)  # keeps a covariate that never varies at zero
    with warnings.catch_warnings(action="ignore"):  # all are about its standard errors
        fitter.fit(
            pd.DataFrame(table),
            *("duration", "ended"),
            weights_col="weight",
            regressors={part: [f"{part}_{name}" for name in own] for part, own in parts.items()},
        )
    return {
        part: {name: round(float(fitter.params_[part, f"{part}_{name}"]), 5) for name in own}
        for part, own in parts.items()
    }


def fit_cure_model(cases: Cases, search: Search) -> CureModel:
    ended, folds = int(cases.ended.sum()), len(np.unique(cases.folds))
    if min(ended, len(cases.ended) - ended) < MIN_EACH or folds < 3:
        raise TooFewRunsError(
            f"This predictor needs {MIN_EACH} runs that generalised and {MIN_EACH} that did not, "
            f"at several settings. These have {ended} and {len(cases.ended) - ended}."
        )
    raw = np.column_stack(list(cases.features.values())).astype(float)
    emphasis = [search.emphasis.get(name, 1) for name in cases.features]
    means = raw.mean(0).round(4)
    deviations = (np.maximum(raw.std(0), MIN_DEVIATION) / emphasis).round(4)
    rows = standardised(raw, means, deviations)
    # Cases that ended have more to tell.
    luck = np.random.RandomState(0).exponential(1 / (cases.weights * (1 + 2 * cases.ended)))
    chosen = np.argsort(luck)[: search.landmarks]
    landmarks = rows[chosen].round(2)
    timing = _best_timing(cases, rows, landmarks, search)
    x, everyone = timing.basis.values, np.ones(len(rows), bool)

    # The odds are asked for as if each case had been given ten times its guessed time.
    classifier = LogisticRegression(C=1 / timing.ridge, max_iter=300, tol=1e-3)
    short = np.clip(timing.guesses + 1 - cases.log_given, 0, 2)[:, None]
    given, ample = (np.hstack([x, s, s**2], dtype=np.float32) for s in (short, 0 * short))
    odds = _guesses(classifier, given, cases.ended, cases, everyone, ample)

    is_other_fold = cases.folds[:, None] != cases.folds[chosen]
    novelty = distances(rows, landmarks).min(axis=1, where=is_other_fold, initial=np.inf)
    named = dict(zip(cases.features, rows.T, strict=True))
    parts = covariates(timing.guesses, odds, novelty, {n: named[n] for n in search.width_features})
    regression = Ridge(timing.ridge).fit(x, cases.log_times, cases.weights * cases.ended)
    return CureModel(
        means=dict(zip(cases.features, means.tolist(), strict=True)),
        deviations=deviations.tolist(),
        landmarks=landmarks.tolist(),
        reach=timing.reach,
        ridge=timing.ridge,
        time=timing.basis.weights_of(regression),
        odds=timing.basis.weights_of(classifier.fit(given, cases.ended, cases.weights)),
        cure=fit_cure(parts, cases),
        usual_novelty=round(float(np.quantile(novelty, 0.99)), 2),
    )
