"""Grokking as escape over a barrier, driven by minibatch noise."""

from math import log10

from groklab.errors import Refusal
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory


def _terms(inputs: Inputs) -> Terms:
    size, rows, lr = (
        inputs.config["train.batch_size"],
        inputs.training_rows,
        inputs.config["optimizer.lr"],
    )
    if size == "full" or size >= rows:
        raise Refusal("A full batch has no gradient noise, so the rate of escape is zero.")
    temperature = lr * (1 / size - 1 / rows)  # rows are drawn without replacement
    return {"fixed": -log10(lr), "log_A": 1, "barrier": 1e-6 / temperature}


THEORIES = [
    Theory(
        name="kramers",
        formula="t = (A / lr) · 10^(barrier / T), with T = 10⁶ · lr · (1/batch − 1/rows)",
        source="Kramers escape, as the grokking-step paper's section 7 discusses it.",
        terms=_terms,
        constants={"log_A": 0, "barrier": 0},
    )
]
