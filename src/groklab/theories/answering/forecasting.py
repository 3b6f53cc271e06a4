"""The answer to "should I keep waiting?", from as much of a run as there is."""

from contextlib import suppress
from dataclasses import replace
from functools import cache

from groklab.config.keys import Settings
from groklab.errors import InputError, Refusal
from groklab.runs.outcome import milestones_of
from groklab.runs.trace import Trace
from groklab.theories.answering.predicting import Prediction, observed, prediction_of
from groklab.theories.answering.shipped import shipped_field
from groklab.theories.fitting.cases import GEN_THRESHOLD
from groklab.theories.inputs import inputs_of, table_rows
from groklab.theories.learned.curve_features import Features, curves_until
from groklab.theories.learned.field import FIELD, FieldFit
from groklab.theories.learned.forecaster import Forecaster, config_group, groups_of

NAME = "cycle4-forecast"
MAX_ROWS = 50_000  # a larger table is far outside the corpus, and slow to measure
DEFAULT_WAIT = 10  # times the steps so far, for a run that has no budget left


@cache
def _shipped() -> tuple[Forecaster, FieldFit]:
    stored = shipped_field()
    return Forecaster(**stored["forecaster"]), FieldFit(**stored["theory"]["fit"])


def _config(settings: Settings, fit: FieldFit) -> Features | None:
    """None unless the config is whole, and like those of the corpus."""
    with suppress(InputError, Refusal):
        if table_rows(settings) <= MAX_ROWS:
            terms = FIELD.terms(inputs_of(settings))
            return None if fit.is_far_from(terms) else config_group(fit, terms)
    return None


def _warnings(settings: Settings) -> list[str]:
    if "train.gen_loss" not in settings and settings["train.gen_threshold"] == GEN_THRESHOLD:
        return []
    return [f"The forecast is of a test accuracy of {GEN_THRESHOLD}, not of this run's threshold."]


def forecast_of(trace: Trace, settings: Settings, at: int, in_steps: bool = True) -> Prediction:
    """Nothing that was logged after `at` is read."""
    budget = settings.get("train.steps", 0)
    budget = budget if budget > at else DEFAULT_WAIT * max(at, 1)
    t_gen = milestones_of(settings)["gen"].first_step(trace)
    if t_gen is not None and t_gen <= at:
        return replace(observed(NAME, t_gen, budget), at=at)
    (forecaster, fit), curves = _shipped(), curves_until(trace, at)
    known = (settings, _config(settings, fit)) if in_steps else (None, None)
    try:
        outlook = forecaster.outlook(curves, *known)
    except Refusal as refusal:
        return Prediction(theory=NAME, refused=str(refusal), at=at)
    used = list(groups_of(curves, *known))
    found = prediction_of(NAME, outlook, budget, earliest=at + 1)
    return replace(
        found,
        at=at,
        used=used,
        warnings=[*found.warnings, *_warnings(settings)],
        held_out=shipped_field()["forecast_scores"]["config" if "config" in used else "curve"],
    )
