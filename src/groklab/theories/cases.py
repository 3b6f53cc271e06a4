"""A case is a finished run as the scorer holds it: what a theory may see, apart from the answer."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from groklab.errors import InputError, Refusal
from groklab.runs.identity import cell_identity
from groklab.runs.run import SHORT_ID, Run
from groklab.runs.trace import TRACE_KEYS, logged
from groklab.theories.inputs import Inputs, Known, PilotRun
from groklab.theories.theory import PROBE_SPACING, Terms, Theory

GEN_THRESHOLD = 0.95

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Case:
    run: Run
    inputs: Inputs

    @cached_property
    def cell(self) -> Hashable:
        return cell_identity(self.run._settings)


def cases_of(runs: Iterable[Run]) -> list[Case]:
    """In order of id, so that no result depends on the order in which runs finished."""
    cases = []
    for run in sorted(runs, key=lambda run: run.id):
        if run.status == "crashed":
            continue
        try:
            if run.time_unit != "step":
                raise InputError("It counts epochs. Import it with --steps-per-epoch.")
            inputs = Inputs._of(run._settings)
        except InputError as error:
            log.warning("Run %s cannot be scored. %s", run.id[:SHORT_ID], error)
            continue
        same_threshold = run._settings["train.gen_threshold"] == GEN_THRESHOLD
        cases.append(
            Case(run if same_threshold else run.with_thresholds(gen=GEN_THRESHOLD), inputs)
        )
    return cases


def _probe(run: Run, window: int) -> dict[str, tuple[float, ...]] | None:
    """The trace at every 25th step of the window, so that its own grid and length stay hidden."""
    if run.steps <= window or (run.t_gen is not None and run.t_gen <= window):
        return None
    grid = tuple(range(0, window + 1, PROBE_SPACING))
    columns = Known(step=grid)
    # Progress measures stay out: restricted loss knows the final model's frequencies.
    for key in TRACE_KEYS[1:]:
        steps, values = logged(run._columns, key)
        points = np.searchsorted(steps, grid, "right") - 1
        # In a coarser log, repeated values would betray the grid.
        if points[0] >= 0 and (steps[points] >= 0.98 * np.array(grid)).all():
            columns[key] = tuple(values[points].tolist())
    return columns if "test_acc" in columns else None


def _cost(inputs: Inputs, steps: float) -> float:
    return steps * inputs.training_rows * inputs.parameters


def _pilots(case: Case, pool: Sequence[Case], share: float) -> tuple[PilotRun, ...]:
    """Runs of the same family in other cells, dearest first, while the allowance lasts.

    The allowance comes from the bare clock with A = 1. The true cost would give the answer away.
    """
    rate = case.inputs.decay_rate
    allowance = share * _cost(case.inputs, 1 / rate) if rate else 0
    others = [c for c in pool if c.inputs.family == case.inputs.family and c.cell != case.cell]
    others = [case for case in others if case.inputs._parameters]
    chosen = []
    for other in sorted(others, key=lambda c: -_cost(c.inputs, c.run.steps)):
        cost = _cost(other.inputs, other.run.steps)
        if cost <= allowance:
            allowance -= cost
            chosen.append(PilotRun(other.inputs, other.run.t_gen))
    return tuple(chosen)


def inputs_for(theory: Theory, case: Case, pool: Sequence[Case]) -> Inputs | None:
    """What the theory's tier may see. None if the case must be counted apart."""
    if theory.tier == "probe":
        probe = _probe(case.run, theory.window)
        return replace(case.inputs, probe=probe) if probe else None
    if theory.tier == "pilot":
        return replace(case.inputs, pilots=_pilots(case, pool, theory.cost_share))
    return case.inputs


@dataclass(frozen=True, eq=False)
class Reading:
    """What a theory makes of a case: terms, a refusal, or neither if the case is counted apart."""

    case: Case
    terms: Terms | None = None
    refused: str | None = None


def read_cases(theory: Theory, cases: Sequence[Case], pool: Sequence[Case] = ()) -> list[Reading]:
    def read(case: Case) -> Reading:
        try:
            inputs = inputs_for(theory, case, pool or cases)
            return Reading(case, theory.terms(inputs) if inputs else None)
        except Refusal as refusal:
            return Reading(case, refused=str(refusal))

    return [read(case) for case in cases]
