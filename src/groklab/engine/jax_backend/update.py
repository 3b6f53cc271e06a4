"""PyTorch's optimisers, composed from optax, with the interventions that act on a step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from groklab.config.plugins import Code
from groklab.config.schema import Config, rates_taken_by
from groklab.engine.jax_backend.interventions import grokfast, held, orthogonal_gradient
from groklab.models.layers import Weights

Rates = Mapping[str, Any]
"""An optimiser's numbers. They are arguments of the compiled program, so a sweep compiles once."""


def rates_of(config: Config, dtype: str) -> Rates:
    changes = config.intervention
    numbers = config.optimizer.model_dump(exclude={"name", "decay_biases", "plugin"}) | {
        "later_decay": config.optimizer.weight_decay if changes.decay is None else changes.decay,
        "norm": changes.norm if isinstance(changes.norm, float) else 0,
        "gain": changes.grokfast,
        "alpha": changes.grokfast_alpha,
    }
    steps = {"decay_from": np.int32(changes.decay_from), "norm_from": np.int32(changes.norm_from)}
    return jax.device_put({k: np.asarray(v, dtype) for k, v in numbers.items()} | steps)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Optimiser:
    """What decides the shape of the compiled step."""

    name: str
    plugin: Code | None
    decay_biases: bool
    grokfast: bool
    orthograd: bool
    holds_norm: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        own, changes = config.optimizer, config.intervention
        switches = changes.grokfast > 0, changes.orthograd, changes.norm is not None
        return cls(own.name, own.plugin, own.decay_biases, *switches)

    def start(self, rates: Rates, weights: Weights) -> optax.OptState:
        init = self._transform(rates, np.int32(0)).init
        if self.plugin:
            return init(weights)
        # Ours all start at zero, which needs no compilation.
        return jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(init, weights))

    def update(
        self, rates: Rates, step: Array, gradient: Weights, state: optax.OptState, weights: Weights
    ) -> tuple[Weights, optax.OptState]:
        """From the weights at `step` to those at the next."""
        updates, state = self._transform(rates, step).update(gradient, state, weights)
        moved = optax.apply_updates(weights, updates)
        if self.holds_norm:
            is_set = rates["norm"] > 0  # otherwise it stays at its value when the hold begins
            norm = jnp.where(is_set, rates["norm"], optax.tree.norm(weights))
            moved = held(moved, norm, step + is_set >= rates["norm_from"])
        return moved, state

    def _transform(self, rates: Rates, step: Any) -> optax.GradientTransformation:
        now = {
            **rates,
            "lr": rates["lr"] * jnp.where(step < rates["warmup"], step / rates["warmup"], 1),
            "weight_decay": jnp.where(
                step < rates["decay_from"], rates["weight_decay"], rates["later_decay"]
            ),
        }
        filters = [orthogonal_gradient()] * self.orthograd
        filters += [grokfast(rates["gain"], rates["alpha"], step)] * self.grokfast
        if self.plugin:
            taken = {name: now[name] for name in rates_taken_by(self.plugin.function)}
            return optax.chain(*filters, self.plugin.function(**taken))
        return optax.chain(*filters, *self._stages(now), optax.scale(-now["lr"]))

    def _stages(self, rates: Rates) -> list[optax.GradientTransformation]:
        def decayed(weights: Weights) -> dict[str, bool]:
            return {name: self.decay_biases or array.ndim > 1 for name, array in weights.items()}

        decay = optax.add_decayed_weights(rates["weight_decay"], mask=decayed)
        adam = optax.scale_by_adam(rates["beta1"], rates["beta2"], rates["eps"])
        return {
            "adamw": [adam, decay],
            "adam_l2": [decay, adam],
            "sgd": [decay],
            "sgd_momentum": [decay, optax.trace(rates["momentum"])],
        }[self.name]
