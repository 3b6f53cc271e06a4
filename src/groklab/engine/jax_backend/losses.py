"""Losses per row, from logits [rows, classes] and a mask of each row's right class."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def margins(logits: Array, right: Array) -> Array:
    """Each wrong class's logit minus the right one's, and −∞ for the right class itself."""
    right_logit = jnp.where(right, logits, 0).sum(axis=1, keepdims=True)
    return jnp.where(right, -jnp.inf, logits - right_logit)


def cross_entropy(logits: Array, right: Array) -> Array:
    """log(1 + Σ exp(margin)): the value and its gradient stay accurate however small they get."""
    return jax.nn.softplus(jax.nn.logsumexp(margins(logits, right), axis=1))


def _sum_as_numpy_does(terms: Array) -> Array:
    """Eight running sums, joined pairwise, then the remainder: NumPy's order up to 128 terms."""
    whole = terms.shape[1] // 8 * 8
    sums = sum((terms[:, i : i + 8] for i in range(0, whole, 8)), jnp.zeros((1, 8), terms.dtype))
    for _ in range(3):
        sums = sums[:, ::2] + sums[:, 1::2]
    return sum(terms.T[whole:], sums[:, 0])


def textbook_cross_entropy(logits: Array, right: Array) -> Array:
    """Cross-entropy as a NumPy loop rounds it, with softmax − 1 as the right class's gradient.

    Near a loss of 1e-7, the wrong classes' terms vanish one by one as they are added to the right
    class's 1. They keep their gradients while it loses its own, and Adam amplifies the imbalance.
    How many vanish depends on the order of the sum, so that order is fixed.
    """
    fixed = jax.lax.stop_gradient(logits)
    shifted = fixed - fixed.max(axis=1, keepdims=True)
    total = _sum_as_numpy_does(jnp.exp(shifted))
    value = jnp.log(total) - jnp.where(right, shifted, 0).sum(axis=1)
    gradient = jnp.exp(shifted) / total[:, None] - right
    return value + (gradient * (logits - fixed)).sum(axis=1)  # adds 0, with exactly that gradient


def stablemax(logits: Array, right: Array) -> Array:
    """Cross-entropy with exp(x) replaced by x + 1 from zero up, and by 1 / (1 − x) below."""
    logs = jnp.where(logits >= 0, 1, -1) * jnp.log1p(jnp.where(logits >= 0, logits, -logits))
    return cross_entropy(logs, right)


def mse(logits: Array, right: Array) -> Array:
    return jnp.square(logits - right).mean(axis=1)


def hinge(logits: Array, right: Array) -> Array:
    """Weston and Watkins's sum over the wrong classes. With two classes it is the usual hinge."""
    return jax.nn.relu(1 + margins(logits, right)).sum(axis=1)


LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    loss.__name__: loss for loss in (cross_entropy, textbook_cross_entropy, mse, hinge, stablemax)
}
