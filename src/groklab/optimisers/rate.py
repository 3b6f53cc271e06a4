"""The learning rate at a step, as a share of optimizer.lr. `xp` is NumPy or jax.numpy."""

from collections.abc import Callable
from typing import Any

DECAYS: dict[str, Callable[[Any, Any], Any]] = {
    "cosine": lambda xp, progress: (1 + xp.cos(xp.pi * progress)) / 2,
    "linear": lambda xp, progress: 1 - progress,
}


def share_of_rate(xp: Any, schedule: str, step: Any, warmup: Any, length: Any) -> Any:
    """It rises from 0 over the warm-up, and a schedule then takes it to 0 at step `length`."""
    share = xp.where(step < warmup, step / xp.maximum(warmup, 1), 1)
    if decay := DECAYS.get(schedule):
        share = share * decay(xp, xp.clip((step - warmup) / xp.maximum(length - warmup, 1), 0, 1))
    return share
