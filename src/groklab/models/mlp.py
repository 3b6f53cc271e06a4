"""MLPs on concatenated one-hot vectors, or on concatenated copies of one shared embedding."""

import jax.numpy as jnp
from jax import Array

from groklab.models.architecture import Architecture
from groklab.models.fold import Fold, position_index
from groklab.models.layers import ACTIVATIONS, Weights, bias_of, dense, product


def _first_layer(model: Architecture, weights: Weights) -> Array:
    """What each (position, token) adds to the first hidden layer."""
    matrix = weights["hidden0.weight"]
    if model.kind == "onehot_mlp":
        return matrix
    per_position = matrix.reshape(model.positions, model.d_model, model.width)
    return jnp.concatenate([product(weights["embed"], block) for block in per_position])


def features(model: Architecture, weights: Weights, operands: Array) -> Array:
    activate = ACTIVATIONS[model.activation]
    terms = _first_layer(model, weights)[position_index(operands, model.tokens)]
    x = activate(terms.sum(axis=1) + bias_of(weights, "hidden0"))
    for layer in range(1, model.layers):
        x = activate(dense(weights, f"hidden{layer}", x))
    return x


def logits(model: Architecture, weights: Weights, operands: Array) -> Array:
    return dense(weights, "readout", features(model, weights, operands))


def fold(model: Architecture, weights: Weights, operands: Array) -> tuple[Fold, Array]:
    table = _first_layer(model, weights)
    nothing = jnp.zeros((0, 0), table.dtype)
    folded = Fold(
        table=table,
        bias=bias_of(weights, "hidden0"),
        readout=weights["readout.weight"],
        skip=nothing,
        out_bias=bias_of(weights, "readout"),
        coef=nothing,
    )
    return folded, position_index(operands, model.tokens)
