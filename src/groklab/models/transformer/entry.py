"""The transformer's parameters, and which of its shapes fold."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np

from groklab.config.schema import ModelConfig
from groklab.errors import InputError
from groklab.models.architecture import Architecture, ModelEntry, Parameter, Products
from groklab.tasks.dataset import Array

MAX_FOLDED_POSITIONS = 3  # in a deep model, the terms per row grow as the square of this


def _layer_norm(model: Architecture, name: str) -> Iterator[Parameter]:
    if model.norm != "none":
        yield Parameter(f"{name}.gain", (model.d_model,), "gain", 1)
        yield Parameter(f"{name}.offset", (model.d_model,), "offset", 1)


def _parameters(model: Architecture) -> Iterator[Parameter]:
    d = model.d_model
    # "=" is one more token, in one more position, with a logit of its own as in Nanda's model.
    yield Parameter("embed", (model.tokens + 1, d), "embedding", d)
    if not model.sinusoidal:
        yield Parameter("position", (model.positions + 1, d), "embedding", d)
    for layer in range(model.layers):
        block = f"block{layer}"
        for projection in ("query", "key", "value"):
            yield Parameter(f"{block}.{projection}", (d, d), "attention_input", d)
        yield Parameter(f"{block}.output", (d, d), "matrix", d)
        yield from model.dense(f"{block}.up", d, model.width, "matrix")
        yield from model.dense(f"{block}.down", model.width, d, "matrix")
        yield from _layer_norm(model, f"{block}.attention_norm")
        yield from _layer_norm(model, f"{block}.mlp_norm")
    if model.norm == "pre":
        yield from _layer_norm(model, "final_norm")
    yield Parameter("unembed", (d, model.classes + (not model.signature.regression)), "readout", d)


def _sinusoids(model: Architecture) -> dict[str, Array]:
    """Vaswani et al.'s positions: a sine in each even column, and its cosine in the next."""
    if not model.sinusoidal:
        return {}
    position, column = np.ogrid[: model.positions + 1, : model.d_model]
    angle = position / 10_000 ** (column // 2 * 2 / model.d_model)
    return {"position": np.where(column % 2, np.cos(angle), np.sin(angle))}


def _check(config: ModelConfig) -> None:
    if config.d_model % config.heads:
        raise InputError(f"model.heads={config.heads} must divide model.d_model={config.d_model}.")


def _products(model: Architecture) -> Products:
    d, width, classes = model.d_model, model.width, model.classes
    slots = model.positions * model.tokens
    tables = slots * d * d + (d + slots) * d * width
    if model.folds:
        return Products(width * classes, tables + (d + slots + width) * d * classes)
    length, block = model.positions + 1, 4 * d * d + 2 * d * width
    if not model.can_use_kernel:
        last = block + 2 * d * d * model.positions
        return Products((model.layers - 1) * length * block + last + d * classes)
    if model.layers == 1:
        return Products(d * (width + classes), tables)
    first = model.positions * d * width
    return Products(first + (model.layers - 2) * length * block + block + d * classes, tables)


def _from_forward(name: str) -> Callable[..., Any]:
    """That module imports JAX, so it is loaded only when called."""
    return lambda *given: getattr(import_module(f"{__package__}.forward"), name)(*given)


_KEYS = ("width", "layers", "d_model", "heads", "activation", "bias", "norm", "init")

TRANSFORMER = ModelEntry(
    keys=(*_KEYS, "dropout", "positions"),
    parameters=_parameters,
    logits=_from_forward("logits"),
    constants=_sinusoids,
    check=_check,
    reads_tokens=True,
    has_attention=True,
    embedding="embed",
    fold=_from_forward("fold"),
    folds=lambda model: model.layers == 1 and model.norm == "none",
    folds_in_part=lambda model: model.layers == 1 or model.positions <= MAX_FOLDED_POSITIONS,
    products=_products,
)
