"""A fitted theory's answer for one config: a step, an interval and a budget, or a refusal."""

import math
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from groklab.config.fields import MAX_STEPS
from groklab.config.schema import Config
from groklab.engine.schedule import stop_after
from groklab.errors import InputError, Refusal
from groklab.tasks.build import is_dataset
from groklab.theories.answering.shipped import NEWEST_FIRST, shipped
from groklab.theories.fitting.domain import Domain, departures
from groklab.theories.fitting.likelihood import restored
from groklab.theories.fitting.reading import terms_of
from groklab.theories.inputs import Inputs, inputs_of
from groklab.theories.predictor import Outlook, Predictor
from groklab.theories.registry import find_theory
from groklab.theories.scoring.scores import MAIN_TOLERANCE, main_rung
from groklab.theories.theory import Terms, Theory


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What `predict` and `forecast` give. If `refused` holds a reason, there are no numbers."""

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
    critical_fraction: float | None = None  # below it, the run more likely never generalises
    at: int | None = None  # the last step that a forecast saw
    used: list[str] = field(default_factory=list)  # what that forecast read
    probability_ever: float | None = None  # of generalising within any budget

    def to_dict(self) -> dict[str, Any]:
        """The prediction as `--json` prints it."""
        return asdict(self)


@dataclass(frozen=True, repr=False)
class FittedTheory:
    """A theory with its constants and scores. `summary` is what `theories fit --json` prints."""

    theory: Theory
    summary: dict[str, Any]
    domain: Domain

    @cached_property
    def _fit(self) -> Predictor:
        return restored(self.theory, self.summary)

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
    theory, fit = fitted.theory, fitted._fit  # noqa: SLF001
    try:
        terms = terms_of(theory, inputs)
        outlook = fit.outlook(theory, terms, inputs)
    except Refusal as refusal:
        return refusal_by(fitted, str(refusal))
    # A fit to one family has no interval.
    outlook = outlook._replace(interval=outlook.interval or fitted.summary["interval"])
    warnings = *_family_warnings(fitted, inputs), *departures(inputs, fitted.domain)
    return replace(
        prediction_of(theory.name, outlook, config.train.steps),
        drivers=_drivers(theory, fit, terms),
        warnings=[*outlook.warnings, *warnings],
        held_out=_held_out(_scores_like(fitted.summary, inputs.family)),
    )


def prediction_of(name: str, outlook: Outlook, steps: int, earliest: int = 1) -> Prediction:
    shifts = (0, *(outlook.interval or ()))
    t_gen, *interval = (max(earliest, round(outlook.t_gen * 10**shift)) for shift in shifts)
    return Prediction(
        theory=name,
        t_gen=t_gen,
        interval=interval or None,
        budget=_round_up(stop_after(interval[1])) if interval else None,
        steps=steps,
        probability=round(outlook.chance(steps), 3) if outlook.chance else None,
        probability_ever=round(outlook.chance(MAX_STEPS), 3) if outlook.chance else None,
        critical_fraction=outlook.critical_fraction,
        warnings=list(outlook.warnings),
    )


def observed(name: str, t_gen: int, steps: int) -> Prediction:
    return Prediction(
        theory=name,
        t_gen=t_gen,
        interval=[t_gen, t_gen],
        budget=_round_up(stop_after(t_gen)),
        steps=steps,
        probability=float(t_gen <= steps),
        probability_ever=1.0,
        observed=True,
    )


def refusal_by(fitted: FittedTheory, reason: str) -> Prediction:
    held_out = _held_out(fitted.summary.get("held_out"))
    return Prediction(theory=fitted.theory.name, refused=reason, held_out=held_out)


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


def _scores_like(summary: dict[str, Any], family: str) -> dict[str, Any] | None:
    """A study of two sets scores far better on the usual tasks, so their mean would mislead."""
    if sets := summary.get("held_out_by_set"):
        return dict(sets["known" if family in summary["known_families"] else "new"])
    return summary.get("held_out")


def _held_out(scored: dict[str, Any] | None) -> dict[str, Any] | None:
    return scored and {
        **{key: scored[key] for key in ("study", "set") if key in scored},
        "n": scored["n_scored"],
        "tolerance": MAIN_TOLERANCE,
        "share": main_rung(scored)["generalised"],
        "interval_coverage": scored["interval_coverage"],
    }


def _drivers(theory: Theory, fit: Predictor, terms: Terms) -> list[dict[str, Any]]:
    """By what factor each group of terms moves t_gen from where a typical fitted run has it."""
    log_step = partial(fit.log_step, theory)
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


def shipped_theory(name: str | None = None, tier: str = "config") -> FittedTheory:
    asked = find_theory(name).name if name else None
    for path in NEWEST_FIRST:
        if found := _theories_in(path).get(asked or shipped(path)["defaults"].get(tier)):
            return found
    raise InputError(f"{asked} has no constants yet. Pass groklab.fit_theory(...) instead.")


@cache
def _theories_in(path: Path) -> dict[str, FittedTheory]:
    entries, domain = shipped(path)["theories"], shipped(path)["domain"]
    return {e["theory"]: FittedTheory(find_theory(e["theory"]), e, domain) for e in entries}
