"""Changes to training that test a mechanism. Losses and labels are changed where they are made."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from groklab.models.layers import Weights

GUARD = 1e-30


def grokfast(gain: Array, alpha: Array, step: Array) -> optax.GradientTransformation:
    """g + gain·h, where h ← alpha·h + (1 − alpha)·g starts at the first gradient."""

    def update(gradient: Weights, slow: Weights, _: Weights) -> tuple[Weights, Weights]:
        slow = optax.tree.update_moment(gradient, slow, jnp.where(step == 0, 0, alpha), 1)
        return optax.tree.add_scale(gradient, gain, slow), slow

    return optax.GradientTransformation(optax.tree.zeros_like, update)


def orthogonal_gradient() -> optax.GradientTransformation:
    """⊥Grad: each tensor's gradient loses its part along the weights, and keeps its norm."""

    def project(gradient: Array, weight: Array) -> Array:
        # Scaled first, because the squares of a memorised network's gradient underflow.
        peak = jnp.abs(gradient).max()
        unit = gradient / (peak + GUARD)
        rest = unit - weight * jnp.vdot(weight, unit) / (jnp.vdot(weight, weight) + GUARD)
        scaled: Array = rest * jnp.linalg.norm(unit) / (jnp.linalg.norm(rest) + GUARD)
        return scaled * peak

    return optax.stateless(lambda gradient, weights: jax.tree.map(project, gradient, weights))


def held(weights: Weights, norm: Array, active: Array) -> Weights:
    """All weights scaled by one factor, to this total norm."""
    factor = jnp.where(active, norm / optax.tree.norm(weights), 1)
    return {name: factor * array for name, array in weights.items()}
