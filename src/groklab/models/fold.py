"""The fold: the one form to which every model with a single hidden layer reduces.

Inputs come from a small vocabulary, so the work before the activation is done per token and
not per row. A row then only adds up a few table rows:

    lookup(T, b) = b + Σ_k coef[k] · T[index[k]]
    logits = act(lookup(table, bias)) · readout + lookup(skip, out_bias)

Autodiff carries gradients back through the fold, so the textbook model's parameters are what
is trained.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from groklab.models.layers import ACTIVATIONS, summed_rows


class Fold(NamedTuple):
    table: Array  # [table rows, hidden]
    bias: Array  # [hidden]
    readout: Array  # [hidden, classes]
    skip: Array  # [table rows, classes], or empty without a skip path
    out_bias: Array  # [classes]
    coef: Array  # [examples, terms], or empty when every coefficient is 1


def fold_outputs(fold: Fold, index: Array, activation: str) -> Array:
    """The native kernel's reference, and its fallback."""

    def lookup(table: Array, bias: Array) -> Array:
        if not table.size:
            return bias
        return bias + summed_rows(table, index, fold.coef if fold.coef.size else None)

    hidden = ACTIVATIONS[activation](lookup(fold.table, fold.bias))
    return hidden @ fold.readout + lookup(fold.skip, fold.out_bias)


def position_index(operands: Array, tokens: int) -> Array:
    """Row numbers in a table that has a row per (position, token)."""
    return operands + tokens * jnp.arange(operands.shape[1], dtype=operands.dtype)
