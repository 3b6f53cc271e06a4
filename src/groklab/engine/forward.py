"""Any model's plain forward pass and initial weights."""

import numpy as np
from jax import Array

from groklab.config.schema import Config
from groklab.engine.architecture import Architecture
from groklab.engine.initial import initial_weights
from groklab.engine.layers import Weights
from groklab.engine.models import mlp, own, transformer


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
