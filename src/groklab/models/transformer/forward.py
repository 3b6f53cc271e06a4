"""A causal transformer that reads "a b =" and answers at the last position."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from groklab.models.fold import Fold, position_index
from groklab.models.forward_pass import Kernel, Pass
from groklab.models.layers import layer_norm
from groklab.models.transformer.first_block import FirstBlock


def _note(net: Pass, name: str, x: Array) -> Array:
    """x is [position, row, ...]. In the last block it has the last position alone."""
    net.note(name, x.swapaxes(0, 1) if len(x) > 1 else x[0])
    return x


def _attend(net: Pass, block: str, queries: int, x: Array) -> Array:
    """Attention from the last `queries` positions of x, which is [position, row, d_model]."""
    model, weights, (length, rows, _) = net.model, net.weights, x.shape
    head_size = model.d_model // model.heads

    def project(name: str, source: Array) -> Array:
        return net.product(source, weights[f"{block}.{name}"]).reshape(
            -1, rows, model.heads, head_size
        )

    query, key, value = project("query", x[-queries:]), project("key", x), project("value", x)
    # Sequences are a few tokens long, where broadcasting beats thousands of tiny matrix products.
    scores = (query[:, None] * key).sum(axis=-1) * head_size**-0.5
    visible = jnp.tri(length, dtype=bool)[-queries:, :, None, None]
    attention = net.drop(jax.nn.softmax(jnp.where(visible, scores, -jnp.inf), axis=1))
    _note(net, f"{block}.attention", attention.transpose(0, 2, 3, 1))
    mixed = (attention[..., None] * value).sum(axis=1)
    return net.product(mixed.reshape(queries, rows, model.d_model), weights[f"{block}.output"])


def _attend_from_last(net: Pass, kernel: Kernel, block: str, x: Array) -> Array:
    """With one query, it is cheaper to take that back through the key matrix, and to mix the
    inputs before the value matrix, than to project every position."""
    model, weights, rows = net.model, net.weights, x.shape[1]
    head_size = model.d_model // model.heads

    def per_head(matrix: Array) -> Array:
        return matrix.reshape(len(matrix), model.heads, head_size).swapaxes(0, 1)

    query = per_head(net.product(x[-1], weights[f"{block}.query"]))
    probes = net.product(query, per_head(weights[f"{block}.key"] * head_size**-0.5).mT)
    mixed = net.product(kernel.attend(probes, x), per_head(weights[f"{block}.value"]))
    return net.product(mixed.swapaxes(0, 1).reshape(1, rows, -1), weights[f"{block}.output"])


def _feed_forward(net: Pass, block: str, x: Array) -> Array:
    hidden = net.activate(_note(net, f"{block}.hidden.input", net.dense(f"{block}.up", x)))
    net.note("neurons", _note(net, f"{block}.hidden", hidden)[-1])
    return net.dense(f"{block}.down", hidden)


def _features(net: Pass, operands: Array) -> Array:
    """Dropout falls where torch.nn.TransformerEncoderLayer has it."""
    model, weights = net.model, net.weights

    def residual(x: Array, norm: str, branch: Callable[[Array], Array]) -> Array:
        update = branch(layer_norm(weights, norm, x) if model.norm == "pre" else x)
        x = x[-len(update) :] + net.drop(update)
        return layer_norm(weights, norm, x) if model.norm == "post" else x

    if net.kernel:
        x = FirstBlock(net, net.kernel).outputs(operands)
    else:
        tokens = jnp.pad(operands.T, ((0, 1), (0, 0)), constant_values=model.tokens)
        embedded = net.summed_rows(weights["embed"], tokens[..., None])
        x = _note(net, "embed", embedded + weights["position"][:, None])
    for layer in range(bool(net.kernel), model.layers):
        block = f"block{layer}"
        is_last = layer == model.layers - 1  # of which only the last position is read
        attend = partial(_attend, net, block, 1 if is_last else len(x))
        if is_last and net.kernel:
            attend = partial(_attend_from_last, net, net.kernel, block)
        x = _note(net, f"{block}.attended", residual(x, f"{block}.attention_norm", attend))
        x = _note(net, block, residual(x, f"{block}.mlp_norm", partial(_feed_forward, net, block)))
    return layer_norm(weights, "final_norm", x[-1]) if model.norm == "pre" else x[-1]


def logits(net: Pass, operands: Array) -> Array:
    return net.product(net.note("features", _features(net, operands)), net.weights["unembed"])


def fold(net: Pass, operands: Array) -> tuple[Fold, Array]:
    """One block without norm. Its only query is "=", so a score depends on one token alone.

    The table has a row per (head, position, token). Attention weights add up to 1, so measuring
    every input from "=" moves that token's own term into the bias.
    """
    model, weights = net.model, net.weights
    heads, d = model.heads, model.d_model
    query, key, value, output = (
        weights[f"block0.{n}"] for n in ("query", "key", "value", "output")
    )
    up, unembed = weights["block0.up.weight"], weights["unembed"]

    equals = weights["embed"][-1] + weights["position"][-1]
    inputs = (weights["embed"][:-1] + weights["position"][:-1, None] - equals).reshape(-1, d)
    slots = position_index(operands, model.tokens)

    probes = (key * (equals @ query)).reshape(d, heads, -1).sum(axis=-1) * (d // heads) ** -0.5
    # [row, position, head]. The score of "=" is 0.
    scores = net.summed_rows(inputs @ probes, slots[..., None])
    attention = jax.nn.softmax(jnp.pad(scores, ((0, 0), (0, 1), (0, 0))), axis=1)[:, :-1]
    index = slots[..., None] + len(inputs) * jnp.arange(heads, dtype=slots.dtype)

    values = net.product(inputs, value).reshape(len(inputs), heads, -1).swapaxes(0, 1)

    def table_into(matrix: Array) -> Array:
        per_head = net.product(output, matrix).reshape(heads, d // heads, -1)
        return net.product(values, per_head).reshape(heads * len(inputs), -1)

    stream = equals + equals @ value @ output
    folded = Fold(
        table=table_into(up),
        bias=net.dense("block0.up", stream),
        readout=net.product(weights["block0.down.weight"], unembed),
        skip=table_into(unembed),
        out_bias=(stream + net.bias("block0.down")) @ unembed,
        coef=attention.reshape(len(operands), -1),
    )
    return folded, index.reshape(len(operands), -1)
