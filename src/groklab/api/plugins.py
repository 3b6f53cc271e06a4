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

    >>> def larger(p):
    ...     return [(a, b, max(a, b)) for a in range(p) for b in range(p)]
    >>> groklab.register_task("larger", larger)
    >>> groklab.describe_task("task.name=larger", "task.p=10")["rows"]
    100
    """
    TASKS.register(name, rows)


def register_model(name: str, build: Callable[..., Any]) -> None:
    """Make `name` a value of model.kind. `build(shape)` returns a torch.nn.Module.

    The module takes a batch of inputs to [rows, shape.outputs]. `shape` has positions, tokens and
    classes; inputs, features, outputs and length; and width, layers, d_model and heads.
    For JAX, return `init(key)`, which gives a pytree of weights, and `apply(weights, inputs)`.

    >>> from torch import nn
    >>> def bag(shape, size=16):
    ...     embed = nn.EmbeddingBag(shape.tokens, size)
    ...     return nn.Sequential(embed, nn.ReLU(), nn.Linear(size, shape.outputs))
    >>> groklab.register_model("bag", bag)
    >>> groklab.train("model.kind=bag", "model.size=8", "train.steps=10").engine
    'torch'
    """
    MODELS.register(name, build)


def register_optimizer(name: str, build: Callable[..., Any]) -> None:
    """Make `name` a value of optimizer.name.

    `build(params, lr)` returns a torch.optim optimiser, or `build(lr)` an optax transformation.
    It also gets those of weight_decay, beta1, beta2, betas, eps and momentum that it names.

    >>> import optax
    >>> groklab.register_optimizer("lion", lambda lr: optax.lion(lr))
    >>> groklab.train("optimizer.name=lion", "train.steps=10").steps
    10
    """
    OPTIMISERS.register(name, build)
