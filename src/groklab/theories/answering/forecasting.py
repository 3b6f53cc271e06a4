"""The answer to "should I keep waiting?", from as much of a run as there is."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import compress

from groklab.config.keys import Settings
from groklab.errors import InputError, Refusal
from groklab.runs.outcome import Milestone, milestones_of
from groklab.runs.trace import Trace, logged
from groklab.tasks.families import FAMILIES
from groklab.theories.answering.predicting import Prediction, observed, prediction_of
from groklab.theories.answering.shipped import FIELD_PATH, shipped
from groklab.theories.fitting.cases import GEN_THRESHOLD
from groklab.theories.fitting.domain import departures
from groklab.theories.inputs import inputs_of, table_rows
from groklab.theories.learned.curve_features import curves_until
from groklab.theories.learned.field import FieldFit
from groklab.theories.learned.forecaster import Expected, Forecaster, expected_of, seen_of
from groklab.theories.scoring.views import view_within

NAME = "cycle4-forecast"
MAX_ROWS = 50_000  # a larger table is far outside the corpus, and slow to measure
DEFAULT_WAIT = 10  # times the steps so far, for a run that has no budget left
EPOCHS = "The log counts epochs, so its config is not used. Read it with --steps-per-epoch."
FAR_CONFIG = "The config lies outside the corpus, so only its rates are used."
HALF_THE_RATES = "optimizer.lr and optimizer.weight_decay help only together. Give both."
PAST_HORIZON = "The chance counts anything past {:,.0f} as never, so it is low for this budget."
OTHER_MILESTONE = (
    f"A forecast is of a test accuracy of {GEN_THRESHOLD}, which is not this run's threshold."
)
FITTED_TO = {
    "optimizer.name": ("runs of adamw", ["adamw"]),
    "task.name": ("modular arithmetic and similar tables", FAMILIES),
}


@cache
def _shipped() -> tuple[Forecaster, FieldFit]:
    stored = shipped(FIELD_PATH)
    return Forecaster(**stored["forecaster"]), FieldFit(**stored["theories"][0]["fit"])


def _config(settings: Settings, fit: FieldFit) -> tuple[Expected | None, list[str]]:
    """If the config is whole, what it says, and the ways in which it departs from the corpus."""
    with suppress(InputError, Refusal):
        if table_rows(settings) <= MAX_ROWS and (
            found := expected_of(fit, inputs := inputs_of(settings))
        ):
            departed = departures(inputs, shipped(FIELD_PATH)["domain"])
            return found, [FAR_CONFIG] if found.is_far else list(departed)
    return None, list(_unfitted(settings))


def _unfitted(settings: Settings) -> Iterator[str]:
    """What can be said of a config that is partial, or that the predictor refuses."""
    for key, (fitted, names) in FITTED_TO.items():
        if key in settings and settings[key] not in names:
            yield f"The forecaster was fitted to {fitted}, and this one uses {settings[key]}."
    for key in (key for key in settings if key.startswith("intervention.")):
        yield f"The answer does not allow for {key}: no fitted run had it."


def _relapse(milestone: Milestone, trace: Trace, at: int) -> Iterator[str]:
    """One lucky evaluation is enough to mark t_gen."""
    steps, values = logged(trace, milestone.column)
    step, value = steps[steps <= at][-1], values[steps <= at][-1]
    if not milestone.is_met(value):
        yield f"It has not stayed there: at {step:,.0f}, {milestone.column} is {value:.3g}."


def _require_recent_accuracy(trace: Trace, at: int) -> None:
    steps = logged(trace, "test_acc")[0]
    if len(steps := steps[steps <= at]) > 1 and steps[-1] < at / 2:
        raise Refusal(f"The last test accuracy is at {steps[-1]:,.0f}. Add --at {steps[-1]:.0f}.")


def forecast_of(trace: Trace, settings: Settings, at: int, in_steps: bool = True) -> Prediction:
    """Nothing that was logged after `at` is read."""
    budget = settings.get("train.steps", 0)
    budget = budget if budget > at else DEFAULT_WAIT * max(at, 1)
    own, usual = milestones_of(settings)["gen"], Milestone("test_acc", GEN_THRESHOLD)
    t_gen, t_usual = own.first_step(trace), usual.first_step(trace)
    if t_gen is not None and t_gen <= at:
        return replace(observed(NAME, t_gen, budget), at=at, warnings=[*_relapse(own, trace, at)])
    (forecaster, fit), curves = _shipped(), curves_until(trace, at)
    expected, departed = _config(settings, fit) if in_steps else (None, [*_unfitted(settings)])
    try:
        if t_usual is not None and t_usual <= at:
            raise Refusal(f"{OTHER_MILESTONE} It passed that at {t_usual:,}.")
        _require_recent_accuracy(trace, at)
        seen = seen_of(curves, settings if in_steps else None, expected)
    except Refusal as refusal:
        return Prediction(theory=NAME, refused=str(refusal), at=at)
    outlook, used = forecaster.outlook(seen), list(seen.groups)
    doubts = {
        OTHER_MILESTONE: own != usual,
        EPOCHS: not in_steps and "optimizer.lr" in settings,
        HALF_THE_RATES: ("optimizer.lr" in settings) != ("optimizer.weight_decay" in settings),
        PAST_HORIZON.format(seen.horizon): budget > seen.horizon,
    }
    return replace(
        prediction_of(NAME, outlook, budget, earliest=at + 1),
        at=at,
        used=used,
        warnings=[*outlook.warnings, *compress(doubts, doubts.values()), *departed],
        held_out=shipped(FIELD_PATH)["forecast_scores"].get(view_within(used)),
    )
