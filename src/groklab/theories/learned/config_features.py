"""The numbers that the field predictor reads off a config. Most are decades from a usual value."""

from collections.abc import Mapping
from math import log10
from typing import Any

import numpy as np

from groklab.errors import Refusal
from groklab.optimisers.registry import has_clock
from groklab.tasks.measures import Floats
from groklab.theories.candidates.cycle3_terms import gap
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms

LEAST_DECAY = 0.01  # less than this does nothing within any budget of the corpus
KINDS = ("onehot_mlp", "embedding_mlp", "transformer")
OTHER_MODEL = (
    f"The corpus has only the models {', '.join(KINDS)}. Ask about the nearest of them, or train "
    "for a while and use `groklab forecast`, which needs only the curve."
)
# Rounded from a Gaussian process's inverse length scales on the corpus. Any other feature has 1.
EMPHASIS = {
    "likeness": 6,
    "fraction": 3,
    "channels": 3,
    "counted": 3,
    "mirror": 2.5,
    "group_likeness": 2.5,
    "init_scale": 2.5,
    "gap": 2,
    "rows_per_unknown": 1.7,
    "rank_exponent": 1.5,
    "attention": 1.5,
    **dict.fromkeys(("size", "symmetry", "d_model", "gelu", "in_batches"), 0.7),
    **dict.fromkeys(("one_hot", "width", "torch_init", "slow_beta2"), 0.6),
    **dict.fromkeys(("distinct_share", "is_addition", "lr", "heads"), 0.5),
    **dict.fromkeys(("uniform_init", "bias"), 0.3),
}
CAUSES = {
    "the rule's structure": (
        *("channels", "rank_exponent", "distinct_share", "three_operands", "symmetry", "mirror"),
        *("likeness", "group_likeness", "gap", "voted", "counted", "is_addition"),
    ),
    "the amount of training data": ("size", "fraction", "rows_per_unknown", "scarcity"),
    "the model": (
        *("attention", "one_hot", "depth", "pre_norm", "post_norm", "width", "d_model"),
        *("gelu", "square", "dropout", "bias", "heads"),
    ),
    "the initial weights": ("torch_init", "uniform_init", "init_scale"),
    "the loss": ("mse",),
    "the learning rate": ("lr",),
    "the weight decay": ("decay",),
    "beta2": ("slow_beta2",),
    "the batch size": ("batches", "in_batches"),
}


def _task(inputs: Inputs) -> dict[str, float]:
    task, found = inputs.task, inputs.structure
    return {
        "size": log10(task.rows / 2500) / 2,
        "channels": log10(task.measures.channels / task.tokens),
        "rank_exponent": task.measures.rank_exponent - 1,
        "distinct_share": task.measures.distinct_share - 1,
        "three_operands": float(task.positions > 2),
        "symmetry": found.symmetry,
        "mirror": found.mirror,
        "likeness": found.likeness,
        "group_likeness": found.group_likeness - 1,
        "gap": gap(inputs) - 1,
        "voted": found.voted,
        "counted": found.counted,
        "is_addition": float(found.symmetry == 1 and found.group_likeness > 0.999),
    }


def _data(fraction: Any, rows_per_unknown: Any, gap: float) -> dict[str, Any]:
    scarcity = np.minimum(10**-rows_per_unknown, 4) * (1 + gap)
    return {"fraction": fraction, "rows_per_unknown": rows_per_unknown, "scarcity": scarcity}


def with_more_data(terms: Terms, decades: Floats) -> Terms:
    """The terms at other training fractions. Those that depend on the split itself stay."""
    moved = terms["fraction"] + decades, terms["rows_per_unknown"] + decades
    return {**terms, **_data(*moved, terms["gap"])}


def _init_scale(config: Mapping[str, Any]) -> float:
    """A standard deviation counts as a multiple of the one that the named schemes about give."""
    init, usual = config["model.init"], config.get("model.d_model", 128) ** -0.5
    return float(config["model.init_scale"] * (1 if isinstance(init, str) else init / usual))


def _model(inputs: Inputs) -> dict[str, float]:
    config = inputs.config
    norm, init = config.get("model.norm", "none"), config["model.init"]
    return {
        "attention": float(inputs.has_attention),
        "one_hot": float("model.d_model" not in config),
        "depth": log10(config["model.layers"]),
        "pre_norm": float(norm == "pre"),
        "post_norm": float(norm == "post"),
        "width": log10(config["model.width"] / (512 if inputs.has_attention else 256)),
        "d_model": log10(config.get("model.d_model", 128) / 128),
        "gelu": float(config["model.activation"] == "gelu"),
        "square": float(config["model.activation"] == "square"),
        "dropout": min(config.get("model.dropout", 0) * 10, 2) ** 0.5,
        "torch_init": float(init == "torch"),
        "init_scale": log10(_init_scale(config)),
        "uniform_init": float(init == "uniform"),
        "bias": float(config["model.bias"]),
        "heads": log10(config.get("model.heads", 4) / 4),
    }


def _training(inputs: Inputs) -> dict[str, float]:
    config = inputs.config
    batch = config["train.batch_size"]
    batches = 0 if batch == "full" else max(log10(inputs.training_rows / batch), 0)
    return {
        "lr": log10(config["optimizer.lr"] / 1e-3),
        "decay": log10(max(config["optimizer.weight_decay"], LEAST_DECAY)),
        "slow_beta2": min(max(log10(0.02 / (1 - config["optimizer.beta2"])), -0.5), 1.5),
        "batches": batches,
        "in_batches": float(batches > 0),
        "mse": float(config["train.loss"] == "mse"),
    }


def _require_adamw(inputs: Inputs) -> None:
    config = inputs.config
    name = config["optimizer.name"]
    if not (has_clock(name) or (name == "adam_l2" and not inputs.decay_rate)):
        raise Refusal(f"The corpus has only adamw, and this run uses {name}.")
    for key in ("intervention.norm", "intervention.decay"):
        if key in config:
            raise Refusal(f"No run of the corpus has {key} set.")
    if inputs.decay_rate >= 1:
        raise Refusal("With lr·decay of 1 or more, every step erases the weights.")


def config_features(inputs: Inputs) -> dict[str, float]:
    _require_adamw(inputs)
    if inputs.config["model.kind"] not in KINDS:
        raise Refusal(OTHER_MODEL)
    task, per_unknown = _task(inputs), inputs.training_rows / inputs.task.unknowns
    data = _data(log10(inputs.fraction / 0.5), log10(per_unknown / 12), task["gap"])
    return task | data | _model(inputs) | _training(inputs)
