"""A fitted theory's answer for one config: a step, an interval and a budget, or a refusal."""

import json
import math
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from groklab.config.fields import MAX_STEPS
from groklab.config.schema import Config
from groklab.engine.schedule import stop_after
from groklab.errors import InputError, Refusal
from groklab.tasks.build import is_dataset
from groklab.theories.fitting.domain import Domain, departures
from groklab.theories.fitting.likelihood import Fit
from groklab.theories.fitting.reading import terms_of
from groklab.theories.inputs import Inputs, inputs_of
from groklab.theories.registry import find_theory
from groklab.theories.scoring.scores import MAIN_TOLERANCE, main_rung
from groklab.theories.theory import Terms, Theory

SHIPPED_PATH = Path(__file__).with_name("shipped.json")


@dataclass(frozen=True, kw_only=True)
class Prediction:
    theory: str
    t_gen: int | None = None
    interval: list[int] | None = None  # 80%: low and high
    budget: int | None = None  # a train.steps that lets a run at the interval's top finish
    steps: int | None = None  # the config's own budget
    probability: float | None = None  # of generalising within `steps`
    drivers: list[dict[str, Any]] = field(default_factory=list)  # largest first
    trained: list[str] = field(default_factory=list)  # the id of the probe or the pilot
    observed: bool = False  # the probe itself generalised, so t_gen is no prediction
    refused: str | None = None
    warnings: list[str] = field(default_factory=list)
    held_out: dict[str, Any] | None = None  # the theory's score on runs made after its freeze

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, repr=False)
class FittedTheory:
    """A theory with its constants and scores. `summary` is what `theories fit --json` prints."""

    theory: Theory
    summary: dict[str, Any]
    domain: Domain

    def __repr__(self) -> str:
        return f"<FittedTheory {self.theory.name} {self.summary['fit']['constants']}>"


def predict_from_config(fitted: FittedTheory, config: Config) -> Prediction:
    tier = fitted.theory.tier
    if is_dataset(config.task):
        return refusal_by(fitted, "The theories are of tables of tokens, and this is a dataset.")
    if tier != "config":
        return refusal_by(
            fitted, f"It is a {tier} theory: it needs more than a config. Add --{tier}."
        )
    return answer(fitted, inputs_of(config.settings), config)


def answer(fitted: FittedTheory, inputs: Inputs, config: Config) -> Prediction:
    theory, fit, steps = fitted.theory, Fit(**fitted.summary["fit"]), config.train.steps
    try:
        terms = terms_of(theory, inputs)
        step = fit.predict(theory, terms)
    except Refusal as refusal:
        return refusal_by(fitted, str(refusal))
    offsets = fitted.summary["interval"]  # None if the fit had one family
    interval = offsets and [max(1, round(step * 10**offset)) for offset in offsets]
    return Prediction(
        theory=theory.name,
        t_gen=round(step),
        interval=interval,
        budget=_round_up(stop_after(interval[1])) if interval else None,
        steps=steps,
        probability=round(fit.chance(theory, terms, inputs, steps), 3) if fit.odds else None,
        drivers=_drivers(theory, fit, terms),
        warnings=[*_family_warnings(fitted, inputs), *departures(inputs, fitted.domain)],
        held_out=_held_out(fitted),
    )


def observed(fitted: FittedTheory, t_gen: int, config: Config) -> Prediction:
    return Prediction(
        theory=fitted.theory.name,
        t_gen=t_gen,
        interval=[t_gen, t_gen],
        budget=_round_up(stop_after(t_gen)),
        steps=config.train.steps,
        probability=float(t_gen <= config.train.steps),
        observed=True,
    )


def refusal_by(fitted: FittedTheory, reason: str) -> Prediction:
    return Prediction(theory=fitted.theory.name, refused=reason, held_out=_held_out(fitted))


def _family_warnings(fitted: FittedTheory, inputs: Inputs) -> list[str]:
    if inputs.family not in fitted.domain["families"]:
        name = inputs.config.get("task.name", "This task")
        return [f"{name} is not one of the {len(fitted.domain['families'])} fitted families."]
    rows = {row["family"]: row for row in fitted.summary["in_sample"]["families"]}
    if not (row := rows.get(inputs.family)):  # it was merged into another
        return []
    if row["median_error"] is None:
        return [f"None of the {row['n']} fitted runs of {inputs.family} generalised."]
    if abs(row["median_error"]) <= MAIN_TOLERANCE:
        return []
    factor, side = (
        10 ** abs(row["median_error"]),
        "late" if row["median_error"] > 0 else "early",
    )
    return [f"On its fitted runs of {inputs.family}, this theory is {factor:.1f} times too {side}."]


def _held_out(fitted: FittedTheory) -> dict[str, Any] | None:
    scored = fitted.summary.get("held_out")
    return scored and {
        "study": scored["study"],
        "n": scored["n_scored"],
        "tolerance": MAIN_TOLERANCE,
        "share": main_rung(scored)["generalised"],
        "interval_coverage": scored["interval_coverage"],
    }


def _drivers(theory: Theory, fit: Fit, terms: Terms) -> list[dict[str, Any]]:
    """By what factor each group of terms moves t_gen from where a typical fitted run has it."""

    def log_step(terms: Terms) -> float:
        return float(theory.law(terms, fit.constants))

    shifts = {
        cause: log_step(terms) - log_step({**terms, **{n: fit.typical[n] for n in names}})
        for cause, names in theory.drivers.items()
    }
    ranked = sorted(shifts.items(), key=lambda item: -abs(item[1]))
    return [{"cause": cause, "factor": float(f"{10**shift:.3g}")} for cause, shift in ranked]


def _round_up(steps: int) -> int:
    """To two significant digits, and no further than train.steps goes."""
    unit = 10 ** max(0, len(str(steps)) - 2)
    return min(int(math.ceil(steps / unit) * unit), MAX_STEPS)


@cache
def shipped() -> dict[str, Any]:
    """The constants and scores of the latest freeze. tools/ship_theories.py writes them."""
    return json.loads(SHIPPED_PATH.read_bytes())  # type: ignore[no-any-return]


def shipped_theory(name: str | None = None, tier: str = "config") -> FittedTheory:
    theory = find_theory(name or shipped()["defaults"][tier])
    for entry in shipped()["theories"]:
        if entry["theory"] == theory.name:
            return FittedTheory(theory, entry, shipped()["domain"])
    raise InputError(f"{theory.name} has no constants yet. Pass groklab.fit_theory(...) instead.")
