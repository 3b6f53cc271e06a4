"""The models and losses as a textbook writes them: one example at a time, with no shortcuts.

Nothing here comes from groklab but the names and shapes of the weights.
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import erf

from tests.compiling import quick_jit


def activate(name, x):
    if name == "relu":
        return jnp.maximum(x, 0)
    return x * x if name == "square" else x * (1 + erf(x / 2**0.5)) / 2


def linear(w, name, x):
    return x @ w[name + ".weight"] + w.get(name + ".bias", 0)


def normalise(w, name, x):
    deviation = jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return (x - x.mean(-1, keepdims=True)) / deviation * w[name + ".gain"] + w[name + ".offset"]


def mlp(model, w, operands):
    x = jax.nn.one_hot(operands, model.tokens)
    x = (x @ w["embed"] if model.kind == "embedding_mlp" else x).reshape(-1)
    for layer in range(model.layers):
        x = activate(model.activation, linear(w, f"hidden{layer}", x))
    return linear(w, "readout", x)


def attention(model, w, block, x):
    size = model.d_model // model.heads
    heads = []
    for head in range(model.heads):
        columns = slice(head * size, (head + 1) * size)
        q, k, v = (x @ w[f"{block}.{name}"][:, columns] for name in ("query", "key", "value"))
        weights = jnp.tril(jnp.exp(q @ k.T / size**0.5))
        heads.append(weights / weights.sum(1, keepdims=True) @ v)
    return jnp.hstack(heads) @ w[f"{block}.output"]


def transformer(model, w, operands):
    def pre(name, x):
        return normalise(w, name, x) if model.norm == "pre" else x

    def post(name, x):
        return normalise(w, name, x) if model.norm == "post" else x

    x = w["embed"][jnp.append(operands, model.tokens)] + w["position"]
    for layer in range(model.layers):
        block = f"block{layer}"
        first, second = f"{block}.attention_norm", f"{block}.mlp_norm"
        x = post(first, x + attention(model, w, block, pre(first, x)))
        hidden = activate(model.activation, linear(w, f"{block}.up", pre(second, x)))
        x = post(second, x + linear(w, f"{block}.down", hidden))
    return (pre("final_norm", x) @ w["unembed"])[-1]


def loss_of(name, logits, label):
    target = jax.nn.one_hot(label, len(logits))
    if name == "mse":
        return ((logits - target) ** 2).mean()
    if name == "hinge":
        return ((1 - target) * jnp.maximum(0, 1 + logits - logits[label])).sum()
    return jnp.log(jnp.exp(logits).sum()) - logits[label]


def score_and_gradient(model, loss, weights, operands, labels):
    """The mean loss, the rows right, and the gradient."""
    forward = transformer if model.kind == "transformer" else mlp

    def mean_loss(w):
        logits = jax.vmap(lambda row: forward(model, w, row))(operands)
        losses = jax.vmap(lambda z, label: loss_of(loss, z, label))(logits, labels)
        return losses.mean(), (logits.argmax(1) == labels).sum()

    (value, right), gradient = quick_jit(jax.value_and_grad(mean_loss, has_aux=True))(weights)
    return value, right, gradient
