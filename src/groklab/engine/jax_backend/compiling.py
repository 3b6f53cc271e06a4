"""Compiles ahead of the call, which keeps compilation out of a run's `seconds`."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import jax

# Fused reductions halve a deep transformer's speed.
_FAST: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
# Before JAX 0.8.3, these keep a packed copy of a matrix, and go on using it after it has changed.
_WITHOUT_LIBRARIES: dict[str, Any] = {
    "xla_cpu_use_xnnpack": False,
    "xla_cpu_experimental_ynn_fusion_type": "",
}


def compiled(method: Callable[..., Any], *arguments: Any) -> jax.stages.Compiled:
    """`method` belongs to a frozen dataclass, and equal ones share a program.

    An argument named `state` is updated in place.
    """
    shapes, tree = jax.tree.flatten(jax.eval_shape(lambda: arguments))
    return _compile(method.__self__, method.__name__, tree, tuple(shapes))  # type: ignore[attr-defined]


@lru_cache(maxsize=32)
def _compile(owner: object, name: str, tree: Any, shapes: tuple[Any]) -> jax.stages.Compiled:
    method = getattr(owner, name)
    function = jax.jit(method, donate_argnames={"state"} & method.__annotations__.keys())
    return function.lower(*jax.tree.unflatten(tree, shapes)).compile(_compiler_options())


def jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """jax.jit with groklab's options, which are not looked up before the first call."""
    jitted = cache(lambda: jax.jit(function, compiler_options=_compiler_options(), **settings))
    return lambda *arguments: jitted()(*arguments)


@cache
def _compiler_options() -> dict[str, Any]:
    return known_options(_FAST if jax.version.__version_info__ >= (0, 8, 3) else _WITHOUT_LIBRARIES)


def known_options(wanted: dict[str, Any]) -> dict[str, Any]:
    """Those that this XLA knows."""
    known = {}
    for name, value in wanted.items():
        with suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: 0).lower().compile({name: value})
            known[name] = value
    return known
