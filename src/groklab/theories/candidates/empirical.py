"""A curve fit with no mechanism, made strong so that it cannot flatter a weak theory."""

from math import log10

from groklab.models.mlp import EMBEDDING_MLP
from groklab.models.registry import MODELS
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory, require_clock

_MAIN = ("lr", "decay", "fraction", "tokens", "classes", "unknowns", "layers")
_FLAGS = ("attention", "embedding", "order_load", "q", "top1")
_PRODUCTS = [
    *((name, name) for name in ("lr", "decay", "fraction", "tokens")),
    *(("attention", name) for name in ("lr", "decay", "fraction", "tokens", "layers")),
    ("lr", "decay"),
    ("fraction", "decay"),
    ("fraction", "tokens"),
    ("fraction", "q"),
]


def _terms(inputs: Inputs) -> Terms:
    require_clock(inputs)
    config, task = inputs.config, inputs.task
    # Centred on the `transformer` preset, so that a term left unfitted adds little.
    base = {
        "lr": log10(config["optimizer.lr"] / 1e-3),
        "decay": log10(config["optimizer.weight_decay"]),
        "fraction": log10(inputs.fraction / 0.6),
        "tokens": log10(task.tokens / 31),
        "classes": log10(task.classes / task.tokens),
        "unknowns": log10(task.unknowns / (2 * task.tokens)),
        "layers": config["model.layers"] - 1,
        "attention": float(inputs.has_attention),
        "embedding": float(MODELS.get(config["model.kind"]) is EMBEDDING_MLP),
        "order_load": task.measures.order_load,
        "q": task.measures.rank_exponent - 1,
        "top1": task.measures.linear_top1_share - 1,
    }
    return {"log_A": 1, **base, **{f"{a}×{b}": base[a] * base[b] for a, b in _PRODUCTS}}


THEORIES = [
    Theory(
        name="empirical",
        formula="log t = a polynomial of 26 terms in the config and the task's measures",
        source="After the grokking-step paper, section 7; the terms are groklab's.",
        terms=_terms,
        constants={"log_A": 3} | dict.fromkeys([*_MAIN, *_FLAGS, *map("×".join, _PRODUCTS)], 0),
    )
]
