"""Shows each case to a theory as its tier allows, and takes down the terms that it reads off."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from groklab.errors import InputError, Refusal
from groklab.runs.run import Run, columns_of
from groklab.runs.trace import TRACE_KEYS, logged
from groklab.theories.fitting.cases import Case
from groklab.theories.fitting.pilots import PilotPool, Price, planned_pilot
from groklab.theories.inputs import Inputs, Known
from groklab.theories.theory import PROBE_SPACING, Terms, Theory, linear


def probe_of(run: Run, window: int) -> dict[str, tuple[float, ...]] | None:
    """The trace at every 25th step of the window, so that its own grid and length stay hidden."""
    if run.steps <= window or (run.t_gen is not None and run.t_gen <= window):
        return None
    grid = tuple(range(0, window + 1, PROBE_SPACING))
    columns = Known(step=grid)
    # Progress measures stay out: restricted loss knows the final model's frequencies.
    for key in TRACE_KEYS[1:]:
        steps, values = logged(columns_of(run), key)
        points = np.searchsorted(steps, grid, "right") - 1
        # In a coarser log, repeated values would betray the grid.
        if points[0] >= 0 and (steps[points] >= 0.98 * np.array(grid)).all():
            columns[key] = tuple(values[points].tolist())
    return columns if "test_acc" in columns else None


def inputs_for(
    theory: Theory, case: Case, pool: PilotPool, price: Price | None = None
) -> Inputs | None:
    """What the theory's tier may see. None if the case must be counted apart."""
    if theory.tier == "probe":
        probe = probe_of(case.run, theory.window)
        return replace(case.inputs, probe=probe) if probe else None
    if theory.pilot and price:
        pilot = pool.find(case, planned_pilot(theory, case.inputs, price))
        return replace(case.inputs, pilots=(pilot,)) if pilot else None
    if theory.tier == "pilot":
        return replace(case.inputs, pilots=pool.affordable(case.inputs, theory.cost_share))
    return case.inputs


def terms_of(theory: Theory, inputs: Inputs) -> Terms:
    """Raises Refusal, or InputError if the theory's own code is at fault."""
    terms = theory.terms(inputs)
    if not (
        isinstance(terms, Mapping) and all(isinstance(v, Real | np.bool_) for v in terms.values())
    ):
        raise InputError(f"{theory.name}: terms must return a dict of numbers, not {terms!r:.60}.")
    needed = {*(theory.constants if theory.law is linear else ()), *theory.chance}
    if missing := needed - terms.keys():
        raise InputError(f"{theory.name}: terms returns no {', '.join(sorted(missing))}.")
    if theory.law is linear and (unused := terms.keys() - needed - {"fixed"}):
        raise InputError(
            f"{theory.name}: no constant goes with the term {', '.join(sorted(unused))}."
        )
    return terms


@dataclass(frozen=True, eq=False)
class Reading:
    """What a theory makes of a case: terms, a refusal, or neither if the case is counted apart."""

    case: Case
    terms: Terms | None = None
    refused: str | None = None


def read_cases(
    theory: Theory, cases: Sequence[Case], pool: Sequence[Case] = (), price: Price | None = None
) -> list[Reading]:
    """Pilots come from `pool`, or else from the cases themselves."""
    pilots = PilotPool(pool or cases)

    def read(case: Case) -> Reading:
        try:
            inputs = inputs_for(theory, case, pilots, price)
            return Reading(case, terms_of(theory, inputs) if inputs else None)
        except Refusal as refusal:
            return Reading(case, refused=str(refusal))

    return [read(case) for case in cases]
