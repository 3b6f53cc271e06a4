"""The cheaper runs that a pilot theory may see. Cost is steps × training rows × parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from groklab.config.schema import Config
from groklab.errors import InputError, Refusal
from groklab.grids.resolving import to_config
from groklab.runs.identity import cell_identity, training_identity
from groklab.runs.run import columns_of
from groklab.theories.fitting.cases import Case
from groklab.theories.inputs import Inputs, Known, PilotRun, inputs_of
from groklab.theories.theory import Theory

Price = Callable[[Inputs], float]
"""The t_gen that the config tier predicts. The true one would give the answer away."""


def _cost(inputs: Inputs, steps: float) -> float:
    batch = inputs.config.get("train.batch_size")
    rows = min(inputs.training_rows, batch) if isinstance(batch, int) else inputs.training_rows
    return steps * rows * inputs.parameters


def planned_pilot(theory: Theory, inputs: Inputs, price: Price) -> Config:
    """The run that the theory asks for, with the largest budget that its allowance buys."""
    assert theory.pilot
    settings = {**inputs.config, **theory.pilot(inputs)}
    try:
        pilot = inputs_of(to_config(settings).settings)
    except InputError as error:
        raise Refusal(f"Its pilot cannot be trained. {error}") from None
    if cell_identity(dict(pilot.config)) == cell_identity(dict(inputs.config)):
        raise Refusal("Its pilot would be the run itself.")
    steps = theory.cost_share * _cost(inputs, price(inputs)) / _cost(pilot, 1)
    return to_config(settings | {"train.steps": min(max(1, int(steps)), 10**9)})


class PilotPool:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._by_family: dict[str, list[Case]] = {}
        for case in cases:
            self._by_family.setdefault(case.inputs.family, []).append(case)

    def affordable(self, inputs: Inputs, share: float) -> tuple[PilotRun, ...]:
        """Runs of the family in other cells, dearest first, within a share of the bare clock."""
        rate, cell = inputs.decay_rate, cell_identity(dict(inputs.config))
        allowance = share * _cost(inputs, 1 / rate) if rate else 0
        others = self._by_family.get(inputs.family, [])
        others = [other for other in others if other.cell != cell and other.inputs.has_size]
        chosen = []
        for other in sorted(others, key=lambda c: -_cost(c.inputs, c.run.steps)):
            cost = _cost(other.inputs, other.run.steps)
            if cost <= allowance:
                allowance -= cost
                chosen.append(PilotRun(other.inputs, other.run.t_gen))
        return tuple(chosen)

    def find(self, case: Case, plan: Config) -> PilotRun | None:
        """The planned run, as far as its budget goes, if the pool has it to that length."""
        wanted = training_identity(plan.settings)
        for other in self._by_family.get(case.inputs.family, []):
            # By its budget and not by its length, which would pick pilots by their outcome.
            if other.identity == wanted and other.budget >= plan.train.steps:
                return seen_until(other, plan.train.steps)
        return None


def seen_until(pilot: Case, step: int) -> PilotRun:
    columns, t_gen = columns_of(pilot.run), pilot.run.t_gen
    points = int(np.searchsorted(columns["step"], step, "right"))
    if "test_acc" not in columns:
        raise Refusal("The pilot run has no test accuracy.")
    trace = Known({key: tuple(column[:points]) for key, column in columns.items()})
    return PilotRun(replace(pilot.inputs, probe=trace), t_gen if t_gen and t_gen <= step else None)
