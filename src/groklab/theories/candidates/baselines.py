"""What any theory must beat: a constant, and the clock alone."""

from math import log10

from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory, require_clock


def clock_terms(inputs: Inputs) -> dict[str, float]:
    require_clock(inputs)
    return {"log_A": 1, "fixed": -log10(inputs.decay_rate)}


def _free_exponents(inputs: Inputs) -> Terms:
    require_clock(inputs)
    lr, decay = inputs.config["optimizer.lr"], inputs.config["optimizer.weight_decay"]
    return {"log_A": 1, "lr": log10(lr), "decay": log10(decay)}


THEORIES = [
    Theory(
        name="constant",
        formula="t = A",
        source="A baseline.",
        terms=lambda inputs: {"log_A": 1},
        constants={"log_A": 3},
    ),
    Theory(
        name="clock",
        formula="t = A / (lr·decay)",
        source="The grokking-step paper, section 2; also Notsawo et al., arXiv 2506.05718.",
        terms=clock_terms,
        constants={"log_A": 0},
    ),
    Theory(
        name="free-clock",
        formula="t = A · lr^a · decay^b",
        source="The clock, with its two exponents fitted.",
        terms=_free_exponents,
        constants={"log_A": 0, "lr": -1, "decay": -1},
    ),
]
