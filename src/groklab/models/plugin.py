"""A user's model. Its weights may be any pytree, and the engine holds them as a flat dict."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from groklab.models.architecture import Architecture
from groklab.models.layers import Weights


class Shape(NamedTuple):
    """What a registered model is told."""

    positions: int
    tokens: int
    classes: int
    width: int
    layers: int
    d_model: int
    heads: int


class _Built(NamedTuple):
    init: Callable[[Array], Any]
    apply: Callable[[Any, Array], Array]
    names: list[str]
    tree: Any


@cache
def _built(model: Architecture) -> _Built:
    assert model.plugin
    init, apply = model.plugin.function(Shape(*(getattr(model, name) for name in Shape._fields)))
    leaves, tree = jax.tree.flatten_with_path(jax.eval_shape(init, jax.random.key(0)))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in leaves]
    return _Built(init, apply, names, tree)


def initial_weights(model: Architecture, seed: int) -> dict[str, np.ndarray]:
    built = _built(model)
    with jax.enable_x64(False):  # so that every precision starts from the same point
        leaves = jax.tree.leaves(built.init(jax.random.key(np.uint32(seed))))
    return {name: np.array(leaf, float) for name, leaf in zip(built.names, leaves, strict=True)}


def logits(model: Architecture, weights: Weights, operands: Array) -> Array:
    built = _built(model)
    found = built.apply(built.tree.unflatten(weights[name] for name in built.names), operands)
    expected = len(operands), model.classes
    if found.shape != expected:
        raise ValueError(f"{model.kind} gave logits of shape {found.shape}, not {expected}")
    return found
