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
    "power": Preset(
        "Two post-norm layers on division mod 97, in batches of 512, after Power et al. (2022). "
        "Positions are learned, and the input is 'a b =' with the loss on the answer alone.",
        {
            "task.name": "moddiv",
            "task.p": 97,
            "task.train_fraction": 0.5,
            "model.kind": "transformer",
            "model.layers": 2,
            "model.width": 512,
            "model.norm": "post",
            "model.init": "torch",
            "optimizer.warmup": 10,
            "train.batch_size": 512,
            "train.steps": 100_000,
        },
    ),
    "parity": Preset(
        "The parity of 3 of 40 bits under SGD and hinge loss, after Merrill et al. (2023). "
        "Bits are one-hot and there are two logits, where theirs are ±1 with one.",
        {
            "task.name": "parity",
            "task.bits": 40,
            "task.rows": 1100,
            "task.train_fraction": 0.9091,
            "model.width": 1000,
            "model.bias": True,
            "model.init": "torch",
            "optimizer.name": "sgd",
            "optimizer.lr": 0.1,
            "optimizer.weight_decay": 0.01,
            "train.batch_size": 32,
            "train.loss": "hinge",
            "train.mem_threshold": 0.98,
            "train.steps": 9600,
        },
    ),
    "mnist": Preset(
        "Omnigrok's MLP on 1,000 digits, from weights 8 times too large. They are too few for "
        "95% on the other 4,000, so t_gen is read at 70%.",
        {
            "task.name": "mnist",
            "task.train_fraction": 0.2,
            "model.kind": "mlp",
            "model.width": 200,
            "model.layers": 2,
            "model.bias": True,
            "model.init": "torch",
            "model.init_scale": 8.0,
            "optimizer.weight_decay": 0.1,
            "optimizer.beta2": 0.999,
            "train.batch_size": 200,
            "train.loss": "mse",
            "train.gen_threshold": 0.7,
            "train.steps": 100_000,
        },
    ),
    "teacher": Preset(
        "Omnigrok's student, from weights twice too large, regressing a tanh teacher on 100 rows.",
        {
            "task.name": "teacher",
            "task.rows": 200,
            "task.train_fraction": 0.5,
            "model.kind": "mlp",
            "model.width": 100,
            "model.layers": 2,
            "model.activation": "tanh",
            "model.bias": True,
            "model.init": "torch",
            "model.init_scale": 2.0,
            "optimizer.lr": 3e-4,
            "optimizer.weight_decay": 0.3,
            "optimizer.beta2": 0.999,
            "train.loss": "mse",
            "train.mem_threshold": 0.95,
            "train.tolerance": 0.001,
            "train.steps": 100_000,
        },
    ),
}

DEFAULT_PRESET = "mlp"
