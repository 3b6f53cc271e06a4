"""PyTorch's RMSprop. beta2 is its alpha, and decay is added to the gradient."""

from collections.abc import Mapping
from typing import Any

from groklab.optimisers.entry import OptimiserEntry, Rates, Roles, descent, groups, masked_decay


def _optax(rates: Rates, roles: Roles) -> Any:
    import optax

    scale = optax.scale_by_rms(rates["beta2"], rates["eps"], eps_in_sqrt=False)
    return descent(rates, masked_decay(rates, roles), scale, optax.trace(rates["momentum"]))


def _torch(named: Mapping[str, Any], rates: Rates, roles: Roles) -> list[Any]:
    import torch

    numbers = rates["lr"], rates["beta2"], rates["eps"]
    return [torch.optim.RMSprop(groups(named, rates, roles), *numbers, momentum=rates["momentum"])]


RMSPROP = OptimiserEntry(
    keys=("weight_decay", "beta2", "eps", "momentum", "decay_biases"),
    defaults={"beta2": 0.99, "momentum": 0.0},
    optax=_optax,
    torch=_torch,
)
