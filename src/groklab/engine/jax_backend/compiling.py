"""Compiles ahead of the call, which keeps compilation out of a run's `seconds`."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import jax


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


@cache
def _compiler_options() -> dict[str, Any]:
    """Fused reductions halve a deep transformer's speed. A later XLA may drop the option."""
    options: dict[str, Any] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    }
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options
