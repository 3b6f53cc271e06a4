"""The first-cycle law of the grokking-step paper, and its ablations."""

from functools import partial
from math import log, log10

from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory, require_clock, require_enough_data


def shortest_path(inputs: Inputs) -> int:
    """D: the matrices on the shortest path from a token to a logit."""
    if inputs.has_attention:
        return 2  # the residual stream joins embedding to unembedding at any depth
    return int(inputs.config["model.layers"]) + (2 if "model.d_model" in inputs.config else 1)


def _terms(without: str | None, inputs: Inputs) -> Terms:
    task = inputs.task
    unknowns = task.positions * task.tokens if without == "unknowns" else task.unknowns
    critical = 0 if without == "threshold" else unknowns * log(unknowns) / task.rows
    depth = 1 if without == "depth" else shortest_path(inputs)
    channels = 1 if without == "channels" else task.classes
    require_clock(inputs)
    require_enough_data(inputs, critical)
    return {
        "fixed": -log10(depth * inputs.decay_rate * channels),
        "log_A0": 1,
        "v": -log10(inputs.fraction - critical),
        "w": log10(unknowns / task.classes),
        "gamma": log10(task.rows / task.classes**2),
    }


def _variant(name: str, without: str | None, formula: str) -> Theory:
    return Theory(
        name=name,
        formula=formula,
        source=f"The grokking-step paper, section 3{', with one part removed' if without else ''}.",
        terms=partial(_terms, without),
        constants={"log_A0": 0, "v": 1, "w": 0, "gamma": 0},
    )


THEORIES = [
    _variant("frozen-law", None, "t = A0 · (U/C)^w · (N/C²)^γ / (D · lr·decay · C · (f − f_c)^v)"),
    _variant("law-no-depth", "depth", "frozen-law with D = 1"),
    _variant("law-no-threshold", "threshold", "frozen-law with f_c = 0"),
    _variant("law-no-channels", "channels", "frozen-law without the factor 1/C"),
    _variant("law-vocabulary", "unknowns", "frozen-law with U = positions × tokens"),
]
