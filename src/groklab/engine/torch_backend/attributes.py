"""State that an author keeps outside a state_dict: counters, tensors, helpers and generators."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.lr_scheduler import LRScheduler

from groklab.engine.torch_backend.state import is_plain
from groklab.errors import InputError

_INHERITED = (*vars(torch.nn.Module()), "state", "param_groups", "defaults")


class _Holder(NamedTuple):
    """A kind of object that is restored in place."""

    kind: type
    get: Callable[[Any], Any]
    set: Callable[[Any, Any], object]


def optimiser_state(optimiser: torch.optim.Optimizer) -> dict[str, Any]:
    """A wrapper that never called Optimizer.__init__ has no state_dict of its own."""
    is_scheduled = "initial_lr" in optimiser.param_groups[0]
    if is_scheduled and not any(map(_holder_of, vars(optimiser).values())):
        raise InputError(
            "Its scheduler cannot be saved. Use optimizer.schedule, or keep it as an attribute"
        )
    has_own = "state" in vars(optimiser) and "_optimizer_state_dict_pre_hooks" in vars(optimiser)
    return {"own": optimiser.state_dict() if has_own else None, "more": attributes_of(optimiser)}


def restore_optimiser(optimiser: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """Loading replaces the groups, which a wrapper shares with the optimiser inside it."""
    groups = optimiser.param_groups
    if state["own"]:
        optimiser.load_state_dict(state["own"])
        for group, loaded in zip(groups, optimiser.param_groups, strict=True):
            group.update(loaded)
        optimiser.param_groups = groups
    restore_attributes(optimiser, state["more"])


_HOLDERS = (
    _Holder(torch.optim.Optimizer, optimiser_state, restore_optimiser),
    _Holder(LRScheduler, lambda s: s.state_dict(), lambda s, state: s.load_state_dict(state)),
    _Holder(torch.Generator, torch.Generator.get_state, torch.Generator.set_state),
    _Holder(random.Random, random.Random.getstate, random.Random.setstate),
    _Holder(np.random.RandomState, lambda r: r.get_state(), lambda r, state: r.set_state(state)),
    _Holder(
        np.random.Generator,
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
)


def _holder_of(value: object) -> _Holder | None:
    return next((holder for holder in _HOLDERS if isinstance(value, holder.kind)), None)


def attributes_of(owner: object) -> dict[str, Any]:
    """PyTorch's own classes keep no plain state there, but may be given a helper."""
    is_own = not type(owner).__module__.startswith(("torch.", "groklab."))
    return {
        name: holder.get(value) if holder else value
        for name, value in vars(owner).items()
        if name not in _INHERITED
        and ((holder := _holder_of(value)) or (is_own and is_plain(value)))
    }


def restore_attributes(owner: object, saved: dict[str, Any]) -> None:
    for name, state in saved.items():
        if holder := _holder_of(vars(owner).get(name)):
            holder.set(vars(owner)[name], state)
        else:
            vars(owner)[name] = state
