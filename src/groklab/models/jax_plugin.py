"""A user's JAX model. Its weights may be any pytree, and the engine holds them as a flat dict."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from groklab.errors import InputError
from groklab.models.architecture import Architecture
from groklab.models.layers import Weights
from groklab.models.plugin import build_plugin, check_outputs
from groklab.models.x64 import enable_x64


class _Built(NamedTuple):
    init: Callable[[Array], Any]
    apply: Callable[[Any, Array], Array]
    names: list[str]
    tree: Any


@cache
def _built(model: Architecture) -> _Built:
    built = build_plugin(model)
    if not (isinstance(built, Sequence) and len(built) == 2 and all(map(callable, built))):
        raise InputError(
            "It must return a torch.nn.Module, or the JAX functions (init, apply), "
            f"and not {type(built).__name__}"
        )
    init, apply = built
    leaves, tree = jax.tree.flatten_with_path(jax.eval_shape(init, jax.random.key(0)))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    return _Built(init, apply, names, tree)


def initial_weights(model: Architecture, seed: int) -> dict[str, np.ndarray]:
    built = _built(model)
    with enable_x64(False):  # so that every precision starts from the same point
        leaves = jax.tree.leaves(built.init(jax.random.key(np.uint32(seed))))
    return {name: np.array(leaf, float) for name, leaf in zip(built.names, leaves, strict=True)}


def logits(model: Architecture, weights: Weights, operands: Array) -> Array:
    built = _built(model)
    found = built.apply(built.tree.unflatten(weights[name] for name in built.names), operands)
    return found.reshape(check_outputs(model, found.shape, len(operands)))
