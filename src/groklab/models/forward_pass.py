"""One pass through a model. An entry computes with this, and so need not import JAX."""

from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from groklab.models.architecture import Architecture
from groklab.models.fold import Fold, position_index
from groklab.models.layers import ACTIVATIONS, Weights, bias_of, product, summed_rows


class Kernel(Protocol):
    """Its `fold_outputs` and `product` are faster forms of the plain functions."""

    def attend(self, probes: Array, inputs: Array) -> Array:
        """For each [head, row], the inputs [position, row] mixed by softmax(probe · input)."""

    def fold_outputs(self, fold: Fold, index: Array, activation: str) -> Array: ...

    def product(self, x: Array, matrix: Array) -> Array: ...


class Pass:
    numpy = jnp

    def __init__(
        self,
        model: Architecture,
        weights: Weights,
        dropout_key: Array | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        self.model, self.kernel, self._key = model, kernel, dropout_key
        self.dtype = next(iter(weights.values())).dtype
        self.noted: Weights = {}
        fixed = model.entry.constants(model)
        self.weights = weights | {name: jnp.asarray(a, self.dtype) for name, a in fixed.items()}

    def logits(self, inputs: Array) -> Array:
        return self.model.entry.logits(self, inputs)

    def product(self, x: Array, matrix: Array) -> Array:
        found: Array = (self.kernel.product if self.kernel else product)(x, matrix)
        return found

    def dense(self, name: str, x: Array) -> Array:
        return self.product(x, self.weights[f"{name}.weight"]) + self.bias(name)

    def bias(self, name: str) -> Array:
        return bias_of(self.weights, name)

    def activate(self, x: Array) -> Array:
        return self.drop(ACTIVATIONS[self.model.activation](x))

    def note(self, name: str, x: Array) -> Array:
        """Offers x, which has a row for each input, as an activation. It costs training nothing."""
        self.noted[name] = x
        return x

    def drop(self, x: Array) -> Array:
        """Dropout while training, with a new mask at each call."""
        if self._key is None:
            return x
        self._key, key = jax.random.split(self._key)
        kept = 1 - self.model.dropout
        return jnp.where(jax.random.uniform(key, x.shape, "float32") < kept, x / kept, 0)

    def slots(self, operands: Array) -> Array:
        return position_index(operands, self.model.tokens)

    def summed_rows(self, table: Array, index: Array) -> Array:
        return summed_rows(table, index)

    def plain_fold(self, table: Array, hidden: str, readout: str) -> Fold:
        """The fold of one hidden layer with no attention and no skip path."""
        nothing = jnp.zeros((0, 0), self.dtype)
        matrix = self.weights[f"{readout}.weight"]
        return Fold(table, self.bias(hidden), matrix, nothing, self.bias(readout), nothing)
