"""Your own task, model or optimiser, by name in any config."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, get_args

from groklab.config.plugins import register
from groklab.config.schema import PLUGIN_RATES, ModelKind, OptimizerName, rates_taken_by
from groklab.errors import InputError
from groklab.tasks.families import FAMILIES


def register_task(name: str, rows: Callable[[int], Iterable[Iterable[object]]]) -> None:
    """Make `name` a value of task.name. `rows(p)` gives each row: arguments, then target."""
    register("task", name, rows, FAMILIES, ["p"])


def register_model(name: str, build: Callable[[Any], tuple[Any, Any]]) -> None:
    """Make `name` a value of model.kind. `build(shape)` returns two JAX functions.

    `init(key)` gives a pytree of weights. `apply(weights, operands)` takes integer tokens
    [rows, positions] to logits [rows, classes]. `shape` has positions, tokens, classes, width,
    layers, d_model and heads.
    """
    register("model", name, build, get_args(ModelKind), ["shape"])


def register_optimizer(name: str, build: Callable[..., Any]) -> None:
    """Make `name` a value of optimizer.name. `build` returns an optax transformation.

    It gets those of lr, weight_decay, beta1, beta2, eps and momentum that its signature names, as
    JAX scalars for the current step.
    """
    rates = []
    with suppress(TypeError, ValueError):  # it has no signature
        rates = rates_taken_by(build)
    if callable(build) and "lr" not in rates:
        raise InputError(
            f"The optimizer {name} must take lr, and may take {', '.join(PLUGIN_RATES[1:])}. "
            "For example: lambda lr, weight_decay: optax.lion(lr, weight_decay=weight_decay)."
        )
    register("optimizer", name, build, get_args(OptimizerName), keywords=rates)
