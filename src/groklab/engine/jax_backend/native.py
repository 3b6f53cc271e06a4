"""Calls the native kernel (native/ffi.cc) from compiled JAX code."""

import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from groklab.engine.kernels import library
from groklab.models.fold import Fold

# In the order of the enums in native/activations.h and native/losses.h.
_ACTIVATIONS = ("relu", "gelu", "square", "tanh")
_LOSSES = ("cross_entropy", "textbook_cross_entropy", "mse", "hinge", "stablemax")


def _xla_minor_version() -> int:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return int(re.findall(r"#define XLA_FFI_API_MINOR (\d+)", header)[0])


@cache
def _registered_target(kernel: str, function: str) -> str:
    target = f"groklab_{function}_{kernel}"
    build = library(kernel)
    assert build
    build.groklab_set_xla_version(_xla_minor_version())
    handler = jax.ffi.pycapsule(getattr(build, f"groklab_{function}"))
    jax.ffi.register_ffi_target(target, handler, platform="cpu")
    return target


def _call(
    kernel: str, function: str, arrays: Sequence[Array], shapes: Sequence[Any], **attributes: int
) -> list[Array]:
    results = [jax.ShapeDtypeStruct(shape, arrays[0].dtype) for shape in shapes]
    call = jax.ffi.ffi_call(_registered_target(kernel, function), results)
    return list(call(*arrays, **{name: np.int32(value) for name, value in attributes.items()}))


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
    codes = {"activation": _ACTIVATIONS.index(activation), "loss": _LOSSES.index(loss)}
    return _call(kernel, "fold", (*fold, *examples), shapes, **codes)


@partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def _outputs(kernel: str, fold: Fold, index: Array, activation: str) -> Array:
    shape, code = (len(index), len(fold.out_bias)), _ACTIVATIONS.index(activation)
    return _call(kernel, "fold", (*fold, index), [shape], activation=code)[0]


def _forward(kernel: str, fold: Fold, index: Array, activation: str) -> tuple[Array, Any]:
    return _outputs(kernel, fold, index, activation), (fold, index)


def _backward(kernel: str, activation: str, saved: Any, d_outputs: Array) -> tuple[Fold, None]:
    fold, index = saved
    shapes, code = [array.shape for array in fold], _ACTIVATIONS.index(activation)
    return Fold(*_call(kernel, "fold", (*fold, index, d_outputs), shapes, activation=code)), None


_outputs.defvjp(_forward, _backward)


def _multiply(
    kernel: str, a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    shape = *a.shape[:-2], a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b}
    return _call(kernel, "product", (a, b), [shape], **flags)[0]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _matrix_product(kernel: str, a: Array, b: Array) -> Array:
    return _multiply(kernel, a, b)


def _product_gradients(kernel: str, saved: tuple[Array, Array], d_out: Array) -> tuple[Array, ...]:
    a, b = saved
    return (
        _multiply(kernel, d_out, b, transpose_b=True),
        _multiply(kernel, a, d_out, transpose_a=True),
    )


_matrix_product.defvjp(lambda kernel, a, b: (_multiply(kernel, a, b), (a, b)), _product_gradients)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernel: str, probes: Array, inputs: Array) -> Array:
    return _call(kernel, "attention", (probes, inputs), [probes.shape])[0]


def _attend_back(kernel: str, saved: tuple[Array, Array], d_mixed: Array) -> tuple[Array, ...]:
    return tuple(_call(kernel, "attention", (*saved, d_mixed), [array.shape for array in saved]))


_attend.defvjp(lambda kernel, *arrays: (_attend(kernel, *arrays), arrays), _attend_back)


class NativeKernel(NamedTuple):
    """One build's differentiable functions, for a forward pass."""

    name: str

    def fold_outputs(self, fold: Fold, index: Array, activation: str) -> Array:
        return _outputs(self.name, fold, index, activation)

    def attend(self, probes: Array, inputs: Array) -> Array:
        return _attend(self.name, probes, inputs)

    def product(self, x: Array, matrix: Array) -> Array:
        """Unlike XLA's, it copies no transpose and can use several threads."""
        if matrix.ndim > 2:
            return _matrix_product(self.name, x, matrix)
        flat = _matrix_product(self.name, x.reshape(-1, x.shape[-1]), matrix)
        return flat.reshape(*x.shape[:-1], -1)
