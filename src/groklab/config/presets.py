"""Named set-ups, each written as its differences from the defaults."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    description: str
    settings: Mapping[str, Any]


_NANDA = {
    "task.p": 113,
    "task.train_fraction": 0.3,
    "model.kind": "transformer",
    "model.width": 512,
    "model.bias": True,
    "model.init": "nanda",
    "optimizer.warmup": 10,
    "train.steps": 40_000,
}

PRESETS = {
    "mlp": Preset(
        "The default: a one-hot ReLU MLP on addition mod 31, with accurate float32 arithmetic.", {}
    ),
    "paper1": Preset(
        "mlp as the weight-norm replication ran it: logged every 25 steps, in textbook float32. "
        "There the right class's gradient rounds to zero once the loss nears 1e-7, which inflates "
        "the weight norm at low decay. Use it to reproduce published figures, and mlp otherwise.",
        {"train.precision": "float32_textbook", "train.log_every": 25},
    ),
    "transformer": Preset(
        "Nanda's one-layer transformer on a table small enough to grok in seconds.",
        {**_NANDA, "task.p": 31, "task.train_fraction": 0.6},
    ),
    "nanda": Preset("The one-layer transformer of Nanda et al. (2023), mod 113.", _NANDA),
    "embedding-mlp": Preset(
        "Concatenated shared embeddings into a GELU layer, as in ClevixLab/critical-norm-grokking.",
        {
            "task.p": 59,
            "task.train_fraction": 0.5,
            "model.kind": "embedding_mlp",
            "model.activation": "gelu",
            "model.bias": True,
            "model.init": "normal",
            "optimizer.beta2": 0.999,
            "optimizer.decay_biases": False,
        },
    ),
    "quadratic": Preset(
        "Gromov's square-activation MLP with the settings of d-doshi/Grokking: about 40 steps.",
        {
            "task.p": 97,
            "task.train_fraction": 0.5,
            "model.width": 500,
            "model.activation": "square",
            "model.init": 0.05,
            "optimizer.lr": 0.01,
            "optimizer.weight_decay": 5.0,
            "train.loss": "mse",
            "train.steps": 2000,
        },
    ),
}

DEFAULT_PRESET = "mlp"
