"""A fitted theory's answer for one config: a step, an interval and a budget, or a refusal."""

import json
import math
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from groklab.config.keys import flatten
from groklab.config.schema import Config
from groklab.engine.schedule import stop_after
from groklab.errors import InputError, Refusal
from groklab.theories.domain import Domain, departures
from groklab.theories.fitting import Fit
from groklab.theories.inputs import Inputs
from groklab.theories.registry import find_theory
from groklab.theories.scoring import MAIN_TOLERANCE, main_rung
from groklab.theories.theory import Theory

SHIPPED_PATH = Path(__file__).with_name("shipped.json")


@dataclass(frozen=True, kw_only=True)
class Prediction:
    theory: str
    t_gen: int | None = None
    interval: list[int] | None = None  # 80%: low and high
    budget: int | None = None  # a train.steps that lets a run at the interval's top finish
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
    _domain: Domain

    def _predict(self, config: Config) -> Prediction:
        inputs, name = Inputs._of(flatten(config.resolved())), self.theory.name
        held_out = self._held_out()
        try:
            if self.theory.tier != "config":
                raise Refusal(
                    f"{name} is a {self.theory.tier} theory: it needs more than a config."
                )
            step = Fit(**self.summary["fit"]).predict(self.theory, self.theory.terms(inputs))
        except Refusal as refusal:
            return Prediction(theory=name, refused=str(refusal), held_out=held_out)
        offsets = self.summary["interval"]  # None if the fit had one family
        interval = offsets and [max(1, round(step * 10**offset)) for offset in offsets]
        return Prediction(
            theory=name,
            t_gen=round(step),
            interval=interval,
            budget=_round_up(stop_after(interval[1])) if interval else None,
            warnings=[*self._family_warnings(inputs), *departures(inputs, self._domain)],
            held_out=held_out,
        )

    def _family_warnings(self, inputs: Inputs) -> list[str]:
        if inputs.family not in self._domain["families"]:
            name = inputs.config.get("task.name", "This task")
            return [f"{name} is not one of the {len(self._domain['families'])} fitted families."]
        rows = {row["family"]: row for row in self.summary["in_sample"]["families"]}
        row = rows[inputs.family]
        if row["median_error"] is None:
            return [f"None of the {row['n']} fitted runs of {inputs.family} generalised."]
        if abs(row["median_error"]) <= MAIN_TOLERANCE:
            return []
        factor, side = (
            10 ** abs(row["median_error"]),
            "late" if row["median_error"] > 0 else "early",
        )
        return [
            f"On its fitted runs of {inputs.family}, this theory is {factor:.1f} times too {side}."
        ]

    def _held_out(self) -> dict[str, Any] | None:
        scored = self.summary.get("held_out")
        return scored and {
            "study": scored["study"],
            "n": scored["n_scored"],
            "tolerance": MAIN_TOLERANCE,
            "share": main_rung(scored)["generalised"],
            "interval_coverage": scored["interval_coverage"],
        }

    def __repr__(self) -> str:
        return f"<FittedTheory {self.theory.name} {self.summary['fit']['constants']}>"


def _round_up(steps: int) -> int:
    """To two significant digits."""
    unit = 10 ** max(0, len(str(steps)) - 2)
    return int(math.ceil(steps / unit) * unit)


@cache
def shipped() -> dict[str, Any]:
    """The constants and scores of the latest freeze. tools/ship_theories.py writes them."""
    return json.loads(SHIPPED_PATH.read_bytes())  # type: ignore[no-any-return]


def shipped_theory(name: str | None = None) -> FittedTheory:
    theory = find_theory(name or shipped()["default"])
    for entry in shipped()["theories"]:
        if entry["theory"] == theory.name:
            return FittedTheory(theory, entry, shipped()["domain"])
    raise InputError(f"{theory.name} has no constants yet. Pass groklab.fit_theory(...) instead.")
