"""A transformer's first block as folds, for models that go on after it or have LayerNorm.

The block's inputs take few values: a *slot* is a token at a position, and the last slot is "=".
Its projections and attention scores are therefore tables, and the stream after attention is a
weighted sum of table rows. LayerNorm then only rescales that sum, which goes into the weights.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from groklab.models.architecture import Architecture
from groklab.models.fold import Fold, position_index
from groklab.models.layers import Weights, bias_of, dense, inverse_deviation, layer_norm, product

ApplyFold = Callable[[Fold, Array, str], Array]


class FirstBlock:
    def __init__(self, model: Architecture, weights: Weights, apply: ApplyFold) -> None:
        self.model, self.weights, self.apply = model, weights, apply
        embed, position = weights["embed"], weights["position"]
        operands = (embed[:-1] + position[:-1, None]).reshape(-1, model.d_model)
        self.inputs = jnp.concatenate([operands, embed[-1:] + position[-1:]])
        self.seen = self._normed("pre", "attention_norm", self.inputs)
        self.keys, self.values = (self._per_head(self.seen, name) for name in ("key", "value"))
        self.stream = self._table_into(None)

        up = weights["block0.up.weight"]
        self.bias = bias_of(weights, "block0.up")
        if model.norm != "none":
            name = "block0.mlp_norm" if model.norm == "pre" else "block0.attention_norm"
            self.bias = dense(weights, "block0.up", weights[f"{name}.offset"])
            up = weights[f"{name}.gain"][:, None] * up
            up -= up.mean(axis=0)  # the same as centring the stream
        self.hidden = self._table_into(up)

    def outputs(self, operands: Array) -> Array:
        """[position, row, d_model]: the last position alone if no other block follows."""
        tokens, equals = self.model.tokens, len(self.inputs) - 1
        slots = jnp.pad(position_index(operands, tokens), ((0, 0), (0, 1)), constant_values=equals)
        last = self._output_at(slots, equals)
        if self.model.layers == 1:
            return last[None]
        # The first position sees only itself, so it is computed per token and not per row.
        per_token = self._output_at(jnp.arange(tokens, dtype=slots.dtype)[:, None], 0)
        first = self._lookup(per_token, slots[:, :1], jnp.zeros((0, 0), last.dtype))
        middle = [
            self._output_at(slots[:, : position + 1], position * tokens)
            for position in range(1, self.model.positions)
        ]
        return jnp.stack([first, *middle, last])

    def _output_at(self, slots: Array, first_slot: int) -> Array:
        """For the last column of `slots`, whose position's slots start at `first_slot`."""
        model, count = self.model, len(self.inputs)
        queries = self._per_head(self.seen[first_slot : first_slot + model.tokens], "query")
        scores = jnp.einsum("qhk,shk->qsh", queries, self.keys) * queries.shape[-1] ** -0.5
        chosen = scores.reshape(-1, model.heads)[(slots[:, -1:] - first_slot) * count + slots]
        attention = jax.nn.softmax(chosen, axis=1).reshape(len(slots), -1)
        per_head = slots[..., None] + count * jnp.arange(1, model.heads + 1, dtype=slots.dtype)
        index = jnp.concatenate([per_head.reshape(len(slots), -1), slots[:, -1:]], axis=1)
        coef = jnp.pad(attention, ((0, 0), (0, 1)), constant_values=1)  # the residual's term

        x = self._lookup(self.stream, index, coef)
        if model.norm != "none":
            coef *= inverse_deviation(x)
        down, nothing = self.weights["block0.down.weight"], jnp.zeros((0, 0), x.dtype)
        mlp = Fold(
            self.hidden, self.bias, down, nothing, bias_of(self.weights, "block0.down"), coef
        )
        x = self._normed("post", "attention_norm", x) + self.apply(mlp, index, model.activation)
        return self._normed("post", "mlp_norm", x)

    def _normed(self, place: str, name: str, x: Array) -> Array:
        return layer_norm(self.weights, f"block0.{name}", x) if self.model.norm == place else x

    def _per_head(self, x: Array, name: str) -> Array:
        return product(x, self.weights[f"block0.{name}"]).reshape(len(x), self.model.heads, -1)

    def _table_into(self, matrix: Array | None) -> Array:
        """A row per slot for the residual, then a row per (head, slot) for attention."""
        output, inputs = self.weights["block0.output"], self.inputs
        if matrix is not None:
            output, inputs = product(output, matrix), product(inputs, matrix)
        per_head = output.reshape(self.model.heads, -1, output.shape[1])
        rows = product(self.values.swapaxes(0, 1), per_head)
        return jnp.concatenate([inputs, rows.reshape(-1, output.shape[1])])

    def _lookup(self, table: Array, index: Array, coef: Array) -> Array:
        """A fold with no hidden units."""
        width = table.shape[1]
        empty = (jnp.zeros(shape, table.dtype) for shape in ((0, 0), (0,), (0, width)))
        no_table, no_bias, no_readout = empty
        fold = Fold(no_table, no_bias, no_readout, table, jnp.zeros(width, table.dtype), coef)
        return self.apply(fold, index, "relu")
