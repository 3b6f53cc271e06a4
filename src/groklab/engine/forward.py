"""Any model's plain forward pass and initial weights."""

import jax
import numpy as np
from jax import Array

from groklab.config.keys import Settings, to_config
from groklab.config.schema import Config
from groklab.errors import InputError
from groklab.models import mlp
from groklab.models import plugin as own
from groklab.models.architecture import Architecture
from groklab.models.initial import initial_weights
from groklab.models.layers import Weights
from groklab.models.transformer import forward as transformer
from groklab.runs.checkpoint import Arrays
from groklab.tasks.build import build_table


def starting_weights(config: Config, model: Architecture) -> dict[str, np.ndarray]:
    if not model.plugin:
        return initial_weights(config, model)
    drawn = own.initial_weights(model, config.seed)
    return {name: config.model.init_scale * array for name, array in drawn.items()}


def logits(model: Architecture, weights: Weights, operands: Array) -> Array:
    module = own if model.plugin else transformer if model.kind == "transformer" else mlp
    found: Array = module.logits(model, weights, operands)
    return found


def features(model: Architecture, weights: Weights, operands: Array) -> Array:
    """What the last matrix of a built-in model reads."""
    forward = transformer.features if model.kind == "transformer" else mlp.features
    return forward(model, weights, operands)


def saved_logits(settings: Settings, weights: Arrays, operands: np.ndarray) -> np.ndarray:
    config = to_config(settings)
    model = Architecture.of(config, build_table(config.task))
    is_table = operands.dtype.kind in "iu" and operands.shape[1:] == (model.positions,)
    if not (is_table and ((operands >= 0) & (operands < model.tokens)).all()):
        raise InputError(f"Give rows of {model.positions} tokens from 0 to {model.tokens - 1}.")
    with jax.enable_x64(config.train.precision == "float64"):
        return np.array(logits(model, *jax.device_put((weights, operands))))
