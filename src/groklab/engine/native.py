"""Calls the native kernel (native/kernel.h) from compiled JAX code."""

from functools import cache

import jax
import numpy as np
from jax import Array

from groklab.engine.fold import Fold
from groklab.engine.kernels import library

# In the order of the enums in native/activations.h and native/losses.h.
_ACTIVATIONS = ("relu", "gelu", "square")
_LOSSES = ("cross_entropy", "textbook_cross_entropy", "mse", "hinge", "stablemax")


@cache
def _registered_target(kernel: str) -> str:
    build = library(kernel)
    assert build is not None
    target = f"groklab_fold_{kernel}"
    jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(build.groklab_fold), platform="cpu")
    return target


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
    results = [jax.ShapeDtypeStruct(shape, fold.table.dtype) for shape in shapes]
    return list(
        jax.ffi.ffi_call(_registered_target(kernel), results)(
            *fold,
            *examples,
            activation=np.int32(_ACTIVATIONS.index(activation)),
            loss=np.int32(_LOSSES.index(loss)),
        )
    )
