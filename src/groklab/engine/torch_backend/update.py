"""An optimiser's step, with its schedule and the interventions that act on it.

The arithmetic is that of jax_backend/update.py and interventions.py.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from groklab.config.schema import Config
from groklab.engine.torch_backend.attributes import optimiser_state, restore_optimiser
from groklab.engine.torch_backend.learner import Learner
from groklab.optimisers.entry import RATES, roles_of
from groklab.optimisers.rate import share_of_rate
from groklab.optimisers.registry import optimiser_of

GUARD = 1e-30


def total_norm(tensors: Iterable[Tensor]) -> float:
    """In float64, because the squares of a memorised network's gradient underflow."""
    wide = (tensor.detach().abs().double() for tensor in tensors)
    return float(sum(tensor.square().sum() for tensor in wide)) ** 0.5  # type: ignore[no-any-return]


def _orthogonalise(gradient: Tensor, weight: Tensor) -> None:
    peak = gradient.abs().max()
    unit = gradient / (peak + GUARD)
    rest = unit - weight * (weight * unit).sum() / (weight.square().sum() + GUARD)
    gradient.copy_(rest * unit.norm() / (rest.norm() + GUARD) * peak)


def _needs_closure(optimiser: torch.optim.Optimizer) -> bool:
    closure = inspect.signature(optimiser.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Update:
    def __init__(self, config: Config, learner: Learner) -> None:
        self._own, self._changes = config.optimizer, config.intervention
        self._named = learner.parameters
        rates = {name: getattr(self._own, name) for name in RATES} | self._own.options
        roles = roles_of(self._named, learner.outer_weights, self._own.decay_biases)
        build = optimiser_of(self._own).torch
        assert build
        self._optimisers: list[torch.optim.Optimizer] = build(self._named, rates, roles)
        if not isinstance(first := self._optimisers[0], torch.optim.Optimizer):
            raise TypeError(f"it must return a torch.optim.Optimizer, not {type(first).__name__}")
        self._wants_closure = _needs_closure(first)
        self._first_rates = [group["lr"] for group in self._groups()]
        self._slow: dict[str, Tensor] = {}  # Grokfast's average of past gradients

    def step(self, step: int, backward: Callable[[], Callable[[], Tensor]]) -> None:
        """`backward` adds the batch's gradient, and returns a function that gives its loss."""

        def gradient() -> Callable[[], Tensor]:
            self.clear_gradients()
            loss = backward()
            self._filter()
            return loss

        self._set_rates(step)
        norm = self._norm_to_hold(step)
        if self._wants_closure:
            closure: Any = torch.enable_grad()(lambda: gradient()())
            self._optimisers[0].step(closure)
        else:
            gradient()
            for optimiser in self._optimisers:
                optimiser.step()
        if norm is not None:
            factor = norm / total_norm(self._named.values())
            for tensor in self._named.values():
                tensor.detach().mul_(factor)

    def clear_gradients(self) -> None:
        for tensor in self._named.values():
            tensor.grad = None

    def state(self) -> dict[str, Any]:
        return {"optimisers": list(map(optimiser_state, self._optimisers)), "slow": self._slow}

    def restore(self, state: dict[str, Any]) -> None:
        self._slow = state["slow"]
        for optimiser, own in zip(self._optimisers, state["optimisers"], strict=True):
            restore_optimiser(optimiser, own)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimiser in self._optimisers for group in optimiser.param_groups]

    def _set_rates(self, step: int) -> None:
        own, changes = self._own, self._changes
        if step <= own.warmup > 0 or own.schedule != "constant":
            share = float(share_of_rate(np, own.schedule, step, own.warmup, own.schedule_steps))
            for group, rate in zip(self._groups(), self._first_rates, strict=True):
                group["lr"] = rate * share
        if changes.decay is not None and step == changes.decay_from:
            for group in self._groups():
                if group.get("weight_decay") == own.weight_decay and "never_decays" not in group:
                    group["weight_decay"] = changes.decay

    def _norm_to_hold(self, step: int) -> float | None:
        norm, start = self._changes.norm, self._changes.norm_from
        if isinstance(norm, float):
            return norm if step + 1 >= start else None
        return total_norm(self._named.values()) if norm and step >= start else None

    def _filter(self) -> None:
        own, changes = self._own, self._changes
        if not (own.l1 or own.clip or changes.orthograd or changes.grokfast):
            return
        moved = {n: (t.grad, t.detach()) for n, t in self._named.items() if t.grad is not None}
        for gradient, weight in moved.values() if own.l1 else ():
            gradient.add_(weight.sgn(), alpha=own.l1)
        if own.clip:
            torch.nn.utils.clip_grad_norm_(list(self._named.values()), own.clip)
        for name, (gradient, weight) in moved.items():
            if changes.orthograd:
                _orthogonalise(gradient, weight)
            if changes.grokfast:
                slow = self._slow.get(name, gradient).lerp(gradient, 1 - changes.grokfast_alpha)
                self._slow[name] = slow
                gradient.add_(slow, alpha=changes.grokfast)
