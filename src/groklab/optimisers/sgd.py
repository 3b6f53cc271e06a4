"""Gradient descent, plain and with momentum."""

from collections.abc import Mapping
from typing import Any

from groklab.optimisers.entry import OptimiserEntry, Rates, Roles, descent, groups, masked_decay


def _with_momentum(rates: Rates, roles: Roles) -> Any:
    import optax

    return descent(rates, masked_decay(rates, roles), optax.trace(rates["momentum"]))


def _torch(named: Mapping[str, Any], rates: Rates, roles: Roles) -> list[Any]:
    import torch

    return [torch.optim.SGD(groups(named, rates, roles), rates["lr"], rates["momentum"])]


SGD = OptimiserEntry(
    keys=("weight_decay", "decay_biases"),
    optax=lambda rates, roles: descent(rates, masked_decay(rates, roles)),
    torch=lambda named, rates, roles: _torch(named, {**rates, "momentum": 0}, roles),
)

SGD_MOMENTUM = OptimiserEntry(
    keys=("weight_decay", "momentum", "decay_biases"), optax=_with_momentum, torch=_torch
)
