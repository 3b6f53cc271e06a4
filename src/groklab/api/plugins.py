"""Your own task, model or optimiser, by name in any config.

A keyword whose default is a number, text, a boolean or None becomes a config key, such as
model.depth.
"""

from collections.abc import Callable
from typing import Any

from groklab.models.registry import MODELS
from groklab.optimisers.registry import OPTIMISERS
from groklab.tasks.registry import TASKS


def register_task(name: str, rows: Callable[..., Any]) -> None:
    """Make `name` a value of task.name.

    `rows()` or `rows(p)` returns a Dataset, or gives each row of a table: arguments, then target.
    """
    TASKS.register(name, rows)


def register_model(name: str, build: Callable[..., Any]) -> None:
    """Make `name` a value of model.kind. `build(shape)` returns a torch.nn.Module.

    The module takes a batch of inputs to [rows, shape.outputs]. `shape` has positions, tokens and
    classes; inputs, features, outputs and length; and width, layers, d_model and heads.
    For JAX, return `init(key)`, which gives a pytree of weights, and `apply(weights, inputs)`.
    """
    MODELS.register(name, build)


def register_optimizer(name: str, build: Callable[..., Any]) -> None:
    """Make `name` a value of optimizer.name.

    `build(params, lr)` returns a torch.optim optimiser, or `build(lr)` an optax transformation.
    It also gets those of weight_decay, beta1, beta2, betas, eps and momentum that it names.
    """
    OPTIMISERS.register(name, build)
