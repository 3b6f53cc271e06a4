"""Adam, with decoupled decay and with decay in the gradient."""

from collections.abc import Mapping
from typing import Any

from groklab.optimisers.entry import OptimiserEntry, Rates, Roles, descent, groups, masked_decay

KEYS = ("weight_decay", "beta1", "beta2", "eps", "decay_biases")


def adam_direction(rates: Rates) -> Any:
    import optax

    return optax.scale_by_adam(rates["beta1"], rates["beta2"], rates["eps"])


def torch_adam(named: Mapping[str, Any], rates: Rates, roles: Roles, name: str) -> list[Any]:
    import torch

    betas = rates["beta1"], rates["beta2"]
    build = getattr(torch.optim, name)
    return [build(groups(named, rates, roles), rates["lr"], betas, rates["eps"])]


ADAMW = OptimiserEntry(
    keys=KEYS,
    optax=lambda rates, roles: descent(rates, adam_direction(rates), masked_decay(rates, roles)),
    torch=lambda named, rates, roles: torch_adam(named, rates, roles, "AdamW"),
    has_clock=True,
)

ADAM_L2 = OptimiserEntry(
    keys=KEYS,
    optax=lambda rates, roles: descent(rates, masked_decay(rates, roles), adam_direction(rates)),
    torch=lambda named, rates, roles: torch_adam(named, rates, roles, "Adam"),
)
