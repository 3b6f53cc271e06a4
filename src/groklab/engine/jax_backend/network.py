"""A JAX model's plain forward pass, on NumPy's arrays."""

from functools import partial

import jax
import numpy as np

from groklab.config.schema import Config
from groklab.engine.backend import Network
from groklab.engine.jax_backend.compiling import jit
from groklab.engine.jax_backend.objective import BLOCK_ROWS
from groklab.models.architecture import Architecture
from groklab.models.forward_pass import Pass
from groklab.models.layers import Weights
from groklab.models.registry import architecture_of
from groklab.models.x64 import enable_x64
from groklab.runs.checkpoint import Arrays
from groklab.tasks.build import split_data
from groklab.tasks.dataset import Array, Data


@partial(jit, static_argnums=(0, 1))
def _apply(model: Architecture, part: str, weights: Weights, inputs: jax.Array) -> jax.Array:
    found: jax.Array = getattr(model.entry, part)(Pass(model, weights), inputs)
    return found


def network_of(model: Architecture, data: Data, weights: Arrays) -> Network:
    dtype = next(iter(weights.values())).dtype

    def evaluate(part: str, inputs: Array) -> Array:
        inputs = inputs if model.tokens else inputs.astype(dtype)
        blocks = np.split(inputs, range(BLOCK_ROWS, len(inputs), BLOCK_ROWS))
        with enable_x64(dtype == np.float64):
            return np.concatenate([_apply(model, part, weights, block) for block in blocks])

    features = partial(evaluate, "features") if model.entry.features else None
    return Network(model, data, weights, list(weights), partial(evaluate, "logits"), features)


def saved_network(config: Config, weights: Arrays) -> Network:
    return network_of(architecture_of(config), split_data(config), weights)
