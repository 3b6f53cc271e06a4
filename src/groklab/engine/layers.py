"""The pieces that the models share."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

Weights = dict[str, Array]

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: jnp.where(x <= 0, 0, x),  # XLA's maximum can swallow a NaN
    "gelu": partial(jax.nn.gelu, approximate=False),
    "square": jnp.square,
}


def bias_of(weights: Weights, name: str) -> Array:
    matrix = weights[f"{name}.weight"]
    return weights.get(f"{name}.bias", jnp.zeros(matrix.shape[1], matrix.dtype))


def dense(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + bias_of(weights, name)


def inverse_deviation(x: Array) -> Array:
    variance = jnp.square(x - x.mean(axis=-1, keepdims=True)).mean(axis=-1, keepdims=True)
    return jax.lax.rsqrt(variance + 1e-5)


def layer_norm(weights: Weights, name: str, x: Array) -> Array:
    normalised = (x - x.mean(axis=-1, keepdims=True)) * inverse_deviation(x)
    return normalised * weights[f"{name}.gain"] + weights[f"{name}.offset"]
