"""What a theory is: terms read off its inputs, and a law that joins them with fitted constants."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from groklab.errors import InputError, Refusal, unknown
from groklab.optimisers.registry import has_clock
from groklab.theories.inputs import Inputs

Tier = Literal["config", "probe", "pilot"]
Terms = Mapping[str, Any]  # a number per term; inside a law, an array with one per run
Constants = Mapping[str, float]

PROBE_SPACING = 25


def linear(terms: Terms, constants: Constants) -> Any:
    """The term "fixed", plus each constant times the term of its name."""
    return terms.get("fixed", 0) + sum(value * terms[name] for name, value in constants.items())


@dataclass(frozen=True, kw_only=True)
class Theory:
    """A predictor of log10 t_gen.

    `constants` gives each fitted constant's starting value, which it keeps if the data cannot
    identify it. Of two that the data cannot tell apart, the earlier is fitted.
    """

    name: str
    formula: str
    source: str
    terms: Callable[[Inputs], Terms]
    constants: Constants
    law: Callable[[Terms, Constants], Any] = linear
    objection: Callable[[Terms, Constants], str | None] | None = None  # refuses, once fitted
    tier: Tier = "config"
    window: int = 300  # the last step that a probe sees
    cost_share: float = 0.5  # what a pilot theory's runs may cost, relative to the run predicted
    balance_families: bool = False  # fit with weight 1/√(runs in the family)
    # With `chance`, the law is fitted to the runs that generalised, and a logistic regression on
    # these terms gives the chance of being such a run.
    chance: tuple[str, ...] = ()
    drivers: Mapping[str, Sequence[str]] = field(default_factory=dict)  # a phrase, and its terms
    pilot: Callable[[Inputs], Mapping[str, Any]] | None = None  # the pilot run's own settings
    priced_by: "Theory | None" = None  # predicts the cost, of which that run gets `cost_share`

    def __post_init__(self) -> None:
        if self.tier not in get_args(Tier):
            raise unknown("tier", self.tier, get_args(Tier))
        if self.window < PROBE_SPACING or self.window % PROBE_SPACING:
            raise InputError(f"window={self.window} must be a multiple of {PROBE_SPACING}.")
        priced = self.priced_by is not None and self.priced_by.tier == "config"
        if (self.pilot or self.priced_by) and not (self.pilot and priced and self.tier == "pilot"):
            raise InputError('pilot needs tier="pilot", and a config theory as priced_by.')

    def summary(self) -> dict[str, str]:
        """Its name, tier, formula and source."""
        return {key: getattr(self, key) for key in ("name", "tier", "formula", "source")}


def require_clock(inputs: Inputs) -> None:
    """The argument for the 1/(lr·decay) clock needs Adam's normalisation and decoupled decay."""
    optimiser = inputs.config["optimizer.name"]
    if not has_clock(optimiser):
        raise Refusal(
            f"The 1/(lr·decay) clock is derived for adamw, and this run uses {optimiser}."
        )
    for key in ("intervention.norm", "intervention.decay"):
        if key in inputs.config:
            raise Refusal(f"With {key} set, lr·decay no longer sets the pace.")
    if "optimizer.schedule" in inputs.config:
        raise Refusal("Under a schedule, lr·decay is not one rate.")
    if inputs.decay_rate == 0:
        raise Refusal("With zero weight decay there is no clock to set the delay.")
    if inputs.decay_rate >= 1:
        raise Refusal("With lr·decay of 1 or more, every step erases the weights.")


def require_enough_data(inputs: Inputs, critical_fraction: float) -> None:
    if inputs.fraction <= critical_fraction:
        raise Refusal(
            f"task.train_fraction={inputs.fraction:g} is at or below this task's critical "
            f"fraction f_c = {critical_fraction:.3f}, where the rows may not determine the rule."
        )
