"""The clock, helped by the start of the run or by cheaper runs."""

from math import log10
from statistics import median

import numpy as np

from groklab.errors import Refusal
from groklab.optimisers.registry import has_clock
from groklab.theories.candidates.baselines import clock_terms
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory


def memorised_at(inputs: Inputs) -> int:
    """The first point of the probe at which the training set is fitted."""
    assert inputs.probe
    for point, accuracy in enumerate(inputs.probe["train_acc"]):
        if accuracy >= inputs.config["train.mem_threshold"]:
            return point
    raise Refusal("The run has not memorised by the end of the probe's window.")


def _memorisation(inputs: Inputs) -> Terms:
    assert inputs.probe
    return clock_terms(inputs) | {"t_mem": inputs.probe["step"][memorised_at(inputs)]}


def _early_test_scores(inputs: Inputs) -> Terms:
    assert inputs.probe
    losses = inputs.probe["test_loss"]
    return clock_terms(inputs) | {
        "test_acc": inputs.probe["test_acc"][-1],
        "test_loss": log10(losses[-1] / losses[0]),
    }


def _pilot_prefactor(inputs: Inputs) -> Terms:
    terms = clock_terms(inputs)
    prefactors = [
        log10(t_gen * pilot.decay_rate)
        for pilot, t_gen in inputs.pilots or ()
        if t_gen and pilot.decay_rate and has_clock(pilot.config["optimizer.name"])
    ]
    if not prefactors:
        raise Refusal("No affordable pilot run generalised.")
    return terms | {"pilot": median(prefactors)}


THEORIES = [
    Theory(
        name="mem-plus-clock",
        formula="t = t_mem + A / (lr·decay)",
        source="The clock, started at memorisation.",
        tier="probe",
        terms=_memorisation,
        constants={"log_A": 0},
        law=lambda terms, c: np.log10(terms["t_mem"] + 10 ** (c["log_A"] + terms["fixed"])),
    ),
    Theory(
        name="early-test",
        formula="t = A · 10^(a·test_acc) · (test_loss / its start)^b / (lr·decay), at step 300",
        source="groklab's. It reads the test set, which the other probes do not.",
        tier="probe",
        terms=_early_test_scores,
        constants={"log_A": 0, "test_acc": 0, "test_loss": 0},
    ),
    Theory(
        name="pilot-clock",
        formula="t = A · (the pilots' median t_gen·lr·decay)^b / (lr·decay)",
        source="groklab's: cheaper runs, rescaled by the clock.",
        tier="pilot",
        terms=_pilot_prefactor,
        constants={"log_A": 0, "pilot": 1},
    ),
]
