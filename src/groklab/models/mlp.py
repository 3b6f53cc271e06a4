"""MLPs on numbers, on concatenated one-hot vectors, and on copies of one shared embedding."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from groklab.models.architecture import Architecture, ModelEntry, Parameter, Products

if TYPE_CHECKING:
    from jax import Array

    from groklab.models.forward_pass import Pass

_KEYS = ("width", "layers", "activation", "bias", "init", "dropout")


def _layers(model: Architecture, inputs: int) -> Iterator[Parameter]:
    for layer in range(model.layers):
        yield from model.dense(f"hidden{layer}", inputs, model.width, "matrix")
        inputs = model.width
    yield from model.dense("readout", model.width, model.classes, "readout")


def _mlp(
    parameters: Callable[[Architecture], Iterator[Parameter]],
    first_layer: Callable[[Pass, Array], Array],
) -> ModelEntry:
    def logits(net: Pass, inputs: Array) -> Array:
        x = first_layer(net, inputs) + net.bias("hidden0")
        for layer in range(net.model.layers):
            name = f"hidden{layer}"
            x = net.note(f"{name}.input", net.dense(name, x) if layer else x)
            x = net.note("neurons", net.note(name, net.activate(x)))
        return net.dense("readout", net.note("features", x))

    return ModelEntry(keys=_KEYS, parameters=parameters, logits=logits)


def _token_mlp(
    parameters: Callable[[Architecture], Iterator[Parameter]], table: Callable[[Pass], Array]
) -> ModelEntry:
    """`table` gives what each (position, token) adds to the first hidden layer."""
    return replace(
        _mlp(parameters, lambda net, rows: net.summed_rows(table(net), net.slots(rows))),
        reads_tokens=True,
        folds=lambda model: model.layers == 1,
        fold=lambda net, rows: (net.plain_fold(table(net), "hidden0", "readout"), net.slots(rows)),
    )


def _products_per_row(model: Architecture) -> int:
    return (model.layers - 1) * model.width**2 + model.width * model.classes


def _flat_product(net: Pass, x: Array) -> Array:
    return net.product(x.reshape(len(x), -1).astype(net.dtype), net.weights["hidden0.weight"])


def _embedding_parameters(model: Architecture) -> Iterator[Parameter]:
    yield Parameter("embed", (model.tokens, model.d_model), "embedding", model.d_model)
    yield from _layers(model, model.positions * model.d_model)


def _embedded_table(net: Pass) -> Array:
    blocks = net.weights["hidden0.weight"].reshape(net.model.positions, net.model.d_model, -1)
    table: Array = net.numpy.concatenate([net.product(net.weights["embed"], b) for b in blocks])
    return table


MLP = _mlp(lambda model: _layers(model, model.signature.features), _flat_product)

ONEHOT_MLP = replace(
    _token_mlp(
        lambda model: _layers(model, model.positions * model.tokens),
        lambda net: net.weights["hidden0.weight"],
    ),
    embedding="hidden0.weight",
    products=lambda model: Products(_products_per_row(model)),
)

EMBEDDING_MLP = replace(
    _token_mlp(_embedding_parameters, _embedded_table),
    keys=(*_KEYS, "d_model"),
    embedding="embed",
    products=lambda m: Products(_products_per_row(m), m.positions * m.tokens * m.d_model * m.width),
)
