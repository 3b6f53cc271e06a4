"""A user's model: a PyTorch module, or a pair of JAX functions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from groklab.config.entries import Function, keywords_for, options_of, parameters_of, require_call
from groklab.errors import InputError
from groklab.models.architecture import Architecture, ModelEntry


class _Sizes(NamedTuple):
    positions: int
    tokens: int
    classes: int
    width: int
    layers: int
    d_model: int
    heads: int


class Shape(_Sizes):
    """What a registered model is told. It unpacks to the seven sizes."""

    inputs: tuple[int, ...]  # of one row
    features: int  # the numbers in one row
    outputs: int  # the classes, or the numbers to regress
    length: int | None  # of a row's targets, if there are several


def build_plugin(model: Architecture) -> Any:
    assert model.plugin
    options, signature = dict(model.options), model.signature
    shape = Shape(*(getattr(model, name) for name in Shape._fields))
    shape.inputs, shape.outputs, shape.length = signature.inputs, shape.classes, signature.length
    shape.features = signature.features
    return model.plugin.value(shape, **keywords_for(model.plugin.value, options))


def check_outputs(model: Architecture, found: Sequence[int], rows: int) -> tuple[int, ...]:
    """The shape that the outputs should have. One number a row may come without its last axis."""
    expected = rows, *model.signature.output_shape
    if tuple(found) != expected and (*found, 1) != expected:
        axes = "rows, length, classes" if model.signature.length else "rows, shape.outputs"
        raise InputError(f"It gave outputs of shape {tuple(found)}, not {expected}: [{axes}]")
    return expected


@lru_cache(maxsize=32)
def is_torch_module(model: Architecture) -> bool:
    built = build_plugin(model) if model.plugin else None
    return any(base.__module__ == "torch.nn.modules.module" for base in type(built).__mro__)


def _jax() -> Any:
    return import_module("groklab.models.jax_plugin")


PLUGIN = ModelEntry(
    keys=("width", "layers", "d_model", "heads"),
    parameters=lambda model: (),  # known only once it is built
    logits=lambda net, inputs: _jax().logits(net.model, net.weights, inputs),
    draw=lambda model, seed: _jax().initial_weights(model, seed),
    gives_sequences=True,
)


def plugin_model(function: Function) -> ModelEntry:
    require_call(function, ["shape"])
    return replace(
        PLUGIN, options=options_of("model", parameters_of(function)[1:]), plugin=function
    )
