"""The pieces that the models share."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

Weights = dict[str, Array]

MAX_ONE_HOT = 8192  # rows of a table

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": lambda x: jnp.where(x <= 0, 0, x),  # XLA's maximum can swallow a NaN
    "gelu": partial(jax.nn.gelu, approximate=False),
    "square": jnp.square,
    "tanh": jnp.tanh,
}


@jax.custom_vjp
def product(x: Array, matrix: Array) -> Array:
    """x @ matrix, with a faster gradient. `matrix` has two axes, or as many as x."""
    return x @ matrix


def _product_gradients(saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    x, matrix = saved
    d_x = d_out @ matrix.mT
    if matrix.ndim == 2:
        x, d_out = (array.reshape(-1, array.shape[-1]) for array in (x, d_out))
    # XLA's fast CPU library takes no transposed left factor, so the smaller one is copied.
    copy = jax.lax.optimization_barrier if jax.default_backend() == "cpu" else jnp.asarray
    return d_x, copy(x.mT) @ d_out if x.size <= d_out.size else copy(copy(d_out.mT) @ x).mT


product.defvjp(lambda x, matrix: (x @ matrix, (x, matrix)), _product_gradients)


def summed_rows(table: Array, index: Array, coef: Array | None = None) -> Array:
    """Σ coef · table[index], over the last axis of `index`.

    The gradient of a lookup is a scatter, which a GPU is very slow to add up in a fixed order. It
    multiplies by one-hot rows instead.
    """
    is_product = _prefers_products() and len(table) <= MAX_ONE_HOT
    terms = jax.nn.one_hot(index, len(table), dtype=table.dtype) if is_product else table[index]
    total = (terms if coef is None else terms * coef[..., None]).sum(axis=-2)
    return total @ table if is_product else total


def _prefers_products() -> bool:
    return jax.default_backend() != "cpu"


def bias_of(weights: Weights, name: str) -> Array:
    matrix = weights[f"{name}.weight"]
    return weights.get(f"{name}.bias", jnp.zeros(matrix.shape[1], matrix.dtype))


def inverse_deviation(x: Array) -> Array:
    variance = jnp.square(x - x.mean(axis=-1, keepdims=True)).mean(axis=-1, keepdims=True)
    return jax.lax.rsqrt(variance + 1e-5)


def layer_norm(weights: Weights, name: str, x: Array) -> Array:
    normalised = (x - x.mean(axis=-1, keepdims=True)) * inverse_deviation(x)
    return normalised * weights[f"{name}.gain"] + weights[f"{name}.offset"]
