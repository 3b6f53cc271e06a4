"""PyTorch's optimisers, composed from optax."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import optax
from jax import Array

from groklab.config.schema import OptimizerConfig, OptimizerName
from groklab.engine.layers import Weights

Rates = Mapping[str, Array]
"""An optimiser's numbers. They are arguments of the compiled program, so a sweep compiles once."""


def rates_of(config: OptimizerConfig, dtype: str) -> Rates:
    numbers = config.model_dump(exclude={"name", "decay_biases"})
    return {name: jnp.asarray(value, dtype) for name, value in numbers.items()}


@dataclass(frozen=True)
class Optimiser:
    name: OptimizerName
    decay_biases: bool

    @classmethod
    def of(cls, config: OptimizerConfig) -> Self:
        return cls(config.name, config.decay_biases)

    def transform(self, rates: Rates) -> optax.GradientTransformation:
        def decayed(weights: Weights) -> dict[str, bool]:
            return {name: self.decay_biases or array.ndim > 1 for name, array in weights.items()}

        def learning_rate(step: Array) -> Array:
            return rates["lr"] * jnp.where(step < rates["warmup"], step / rates["warmup"], 1)

        decay = optax.add_decayed_weights(rates["weight_decay"], mask=decayed)
        adam = optax.scale_by_adam(rates["beta1"], rates["beta2"], rates["eps"])
        stages = {
            "adamw": [adam, decay],
            "adam_l2": [decay, adam],
            "sgd": [decay],
            "sgd_momentum": [decay, optax.trace(rates["momentum"])],
        }
        return optax.chain(*stages[self.name], optax.scale_by_learning_rate(learning_rate))
