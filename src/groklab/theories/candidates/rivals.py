"""Other groups' laws that need only the config, with their free constants refitted."""

from math import log, log2, log10

import numpy as np

from groklab.errors import Refusal
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory, require_clock

BITS_PER_PARAMETER = 2.16


def _power_law(inputs: Inputs) -> Terms:
    require_clock(inputs)
    exponents = {
        "model.width": -0.27,
        "task.train_fraction": -2.04,
        "optimizer.lr": -0.50,
        "optimizer.weight_decay": -0.64,
    }
    return {"log_A": 1, "fixed": sum(e * log10(inputs.config[key]) for key, e in exponents.items())}


def _ridge(inputs: Inputs) -> Terms:
    require_clock(inputs)
    spare = 1 - inputs.training_rows / inputs.parameters
    if spare <= 0:
        raise Refusal("The bound needs more parameters than training rows.")
    excess = log(spare * inputs.config["model.init_scale"] ** 2 / 8)
    return {"excess": excess, "rate": 2.02 * inputs.decay_rate}


def _capacity(inputs: Inputs) -> Terms:
    bits = inputs.training_rows * log2(inputs.task.classes)
    return {"log_a": 1, "b": bits / (BITS_PER_PARAMETER * inputs.parameters) / log(10)}


THEORIES = [
    Theory(
        name="power-law",
        formula="t = A · width^−0.27 · f^−2.04 · lr^−0.50 · decay^−0.64",
        source="Kataria, arXiv 2609.10657. Reading its data variable as f is groklab's choice.",
        terms=_power_law,
        constants={"log_A": 1},
    ),
    Theory(
        name="ridge",
        formula="t = ln((m − n)·α² / (8mε)) / (2.02 · lr·decay), for m parameters and n rows",
        source="Xu et al., arXiv 2601.19791, equation 8: a lower bound for linear models.",
        terms=_ridge,
        constants={"ln_epsilon": log(0.01)},
        law=lambda t, c: np.log10(np.maximum((t["excess"] - c["ln_epsilon"]) / t["rate"], 1)),
    ),
    Theory(
        name="capacity",
        formula="t = a · exp(b · bits to memorise / (2.16 · parameters))",
        source="Song and Ye, arXiv 2605.09724. They claim it for t_mem; here it is tried on t_gen.",
        terms=_capacity,
        constants={"log_a": 3, "b": 0},
    ),
]
