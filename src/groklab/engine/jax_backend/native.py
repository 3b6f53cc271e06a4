"""Calls the native kernel (native/kernel.h) from compiled JAX code."""

from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from groklab.engine.kernels import library
from groklab.models.fold import Fold

# In the order of the enums in native/activations.h and native/losses.h.
_ACTIVATIONS = ("relu", "gelu", "square", "tanh")
_LOSSES = ("cross_entropy", "textbook_cross_entropy", "mse", "hinge", "stablemax")


@cache
def _registered_target(kernel: str) -> str:
    build = library(kernel)
    assert build is not None
    target = f"groklab_fold_{kernel}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(build.groklab_fold), platform="cpu")
    return target


def _call(
    kernel: str, fold: Fold, rest: tuple[Array, ...], shapes: list[Any], activation: str, loss: str
) -> list[Array]:
    """native/ffi.cc tells what is asked from the number of arrays in `rest`."""
    results = [jax.ShapeDtypeStruct(shape, fold.out_bias.dtype) for shape in shapes]
    call = jax.ffi.ffi_call(_registered_target(kernel), results)
    codes = {"activation": _ACTIVATIONS.index(activation), "loss": _LOSSES.index(loss)}
    return list(call(*fold, *rest, **{name: np.int32(code) for name, code in codes.items()}))


def call_kernel(
    kernel: str,
    fold: Fold,
    examples: tuple[Array, Array, Array],
    *,
    activation: str,
    loss: str,
    differentiate: bool,
) -> list[Array]:
    """[loss, rows right], then the gradient of each array of the fold if `differentiate`.

    `examples` holds each row's table indices, its label and its weight in the loss.
    """
    shapes = [(2,), *(array.shape for array in fold if differentiate)]
    return _call(kernel, fold, examples, shapes, activation, loss)


@partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def native_outputs(kernel: str, fold: Fold, index: Array, activation: str) -> Array:
    """fold.fold_outputs, for a fold that is one layer of a larger model."""
    shape = len(index), len(fold.out_bias)
    return _call(kernel, fold, (index,), [shape], activation, _LOSSES[0])[0]


def _forward(kernel: str, fold: Fold, index: Array, activation: str) -> tuple[Array, Any]:
    return native_outputs(kernel, fold, index, activation), (fold, index)


def _backward(kernel: str, activation: str, saved: Any, d_outputs: Array) -> tuple[Fold, None]:
    fold, index = saved
    shapes = [array.shape for array in fold]
    return Fold(*_call(kernel, fold, (index, d_outputs), shapes, activation, _LOSSES[0])), None


native_outputs.defvjp(_forward, _backward)
