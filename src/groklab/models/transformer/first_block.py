"""A transformer's first block as one fold, for models that go on after it or have LayerNorm.

The block's inputs take few values: a *slot* is a token at a position, and the last slot is "=".
Its projections and attention scores are therefore tables, and the stream after attention is a
weighted sum of table rows. LayerNorm then only rescales that sum, which goes into the weights.
"""

import jax
import jax.numpy as jnp
from jax import Array

from groklab.models.fold import Fold, position_index
from groklab.models.forward_pass import Kernel, Pass
from groklab.models.layers import inverse_deviation, layer_norm


class FirstBlock:
    def __init__(self, net: Pass, kernel: Kernel) -> None:
        model, weights = net.model, net.weights
        self.net, self.model, self.weights, self.apply = net, model, weights, kernel.fold_outputs
        embed, position = weights["embed"], weights["position"]
        operands = (embed[:-1] + position[:-1, None]).reshape(-1, model.d_model)
        inputs = jnp.concatenate([operands, embed[-1:] + position[-1:]])
        self.equals = len(operands)
        self.first_output = self.equals if model.layers == 1 else 0  # no earlier slot's is read
        self.seen = self._normed("pre", "attention_norm", inputs)

        # Attention weights add up to 1, so measuring values from that of "=" saves its terms.
        self.values = self._per_head(self.seen[:-1] - self.seen[-1], "value")
        of_equals = self.seen[-1] @ weights["block0.value"] @ weights["block0.output"]
        self.residuals = inputs[self.first_output :] + of_equals

    def outputs(self, operands: Array) -> Array:
        """[position, row, d_model]: the last position alone if no other block follows."""
        model = self.model
        slots = position_index(operands, model.tokens).T
        equals = jnp.full_like(slots[0], self.equals)
        if model.layers == 1:
            return self._outputs_at(equals, slots)[None]
        # The first position sees only itself, so it is computed per token and not per row.
        tokens = jnp.arange(model.tokens, dtype=slots.dtype)
        alone = position_index(tokens[:, None].repeat(model.positions, axis=1), model.tokens).T
        own = jnp.concatenate([tokens, *slots[1:], equals])
        outputs = self._outputs_at(own, jnp.hstack([alone, *[slots] * model.positions]))
        per_token, later = jnp.split(outputs, [model.tokens])
        first = self._lookup(per_token, operands[:, :1], jnp.zeros((0, 0), later.dtype))
        return jnp.concatenate([first, later]).reshape(-1, *first.shape)

    def _outputs_at(self, own: Array, slots: Array) -> Array:
        """For each slot in `own`, given the operands' slots in its row: [position, len(own)]."""
        model, weights = self.model, self.weights
        head_starts = self.equals * jnp.arange(model.heads, dtype=slots.dtype)[:, None]
        attended = (slots[:, None] + head_starts).reshape(-1, len(own))
        index = jnp.vstack([attended, own - self.first_output + model.heads * self.equals]).T
        attention = self._attention(own, slots).reshape(attended.shape)
        coef = jnp.pad(attention, ((0, 1), (0, 0)), constant_values=1).T  # the residual's term

        stream, up = self._table_into(None), weights["block0.up.weight"]
        down, down_bias = weights["block0.down.weight"], self.net.bias("block0.down")
        if model.norm == "none":
            bias = self.net.bias("block0.up")
            block = Fold(self._table_into(up), bias, down, stream, down_bias, coef)
            return self.apply(block, index, model.activation)

        x = self._lookup(stream, index, coef)
        norm = "block0.mlp_norm" if model.norm == "pre" else "block0.attention_norm"
        up = weights[f"{norm}.gain"][:, None] * up
        mlp = Fold(
            table=self._table_into(up - up.mean(axis=0)),  # the same as centring the stream
            bias=self.net.dense("block0.up", weights[f"{norm}.offset"]),
            readout=down,
            skip=jnp.zeros((0, 0), x.dtype),
            out_bias=down_bias,
            coef=coef * inverse_deviation(x),
        )
        x = self._normed("post", "attention_norm", x) + self.apply(mlp, index, model.activation)
        return self._normed("post", "mlp_norm", x)

    def _attention(self, own: Array, slots: Array) -> Array:
        """[position, head, len(own)], without the share of "="."""
        first_query = max(self.first_output, self.model.tokens)  # the first position has no choice
        queries = self._per_head(self.seen[first_query:], "query")
        keys = self._per_head(self.seen, "key")
        scores = self.net.product(queries * queries.shape[-1] ** -0.5, keys.mT)
        slots = jnp.pad(slots, ((0, 1), (0, 0)), constant_values=self.equals)
        pairs = jnp.maximum(own - first_query, 0) * len(self.seen) + slots
        chosen = scores.reshape(self.model.heads, -1).T[pairs].mT
        return jax.nn.softmax(jnp.where((slots <= own)[:, None], chosen, -jnp.inf), axis=0)[:-1]

    def _normed(self, place: str, name: str, x: Array) -> Array:
        return layer_norm(self.weights, f"block0.{name}", x) if self.model.norm == place else x

    def _per_head(self, x: Array, name: str) -> Array:
        """[head, slot, head size]"""
        projected = self.net.product(x, self.weights[f"block0.{name}"])
        return projected.reshape(len(x), self.model.heads, -1).swapaxes(0, 1)

    def _table_into(self, matrix: Array | None) -> Array:
        """A row per (head, operand's slot) for attention, then the residuals."""
        output, residuals = self.weights["block0.output"], self.residuals
        if matrix is not None:
            output, residuals = (
                self.net.product(output, matrix),
                self.net.product(residuals, matrix),
            )
        rows = self.net.product(self.values, output.reshape(self.model.heads, -1, output.shape[1]))
        return jnp.concatenate([rows.reshape(-1, output.shape[1]), residuals])

    def _lookup(self, table: Array, index: Array, coef: Array) -> Array:
        """A fold with no hidden units."""
        width = table.shape[1]
        empty = (jnp.zeros(shape, table.dtype) for shape in ((0, 0), (0,), (0, width)))
        no_table, no_bias, no_readout = empty
        fold = Fold(no_table, no_bias, no_readout, table, jnp.zeros(width, table.dtype), coef)
        return self.apply(fold, index, "relu")
