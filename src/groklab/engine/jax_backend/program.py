"""The two compiled functions of a run: take some steps, and measure."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from groklab.engine.jax_backend.objective import Objective, Rows
from groklab.engine.jax_backend.update import Optimiser, Rates
from groklab.engine.schedule import PADDING
from groklab.models.layers import Weights


class State(NamedTuple):
    weights: Weights
    optimiser: optax.OptState


@dataclass(frozen=True)
class Program:
    objective: Objective
    optimiser: Optimiser

    def take_steps(
        self,
        state: State,
        rates: Rates,
        train: Rows,
        batches: Array | None,
        first: Array,
        count: Array,
    ) -> State:
        """`batches` holds the row numbers for each step, or is None for the full batch."""

        def step(i: Array, state: State) -> State:
            weights, moments = state
            rows = train if batches is None else _select(train, batches[i])
            _, gradient = self.objective.score_and_gradient(weights, rows)
            return State(*self.optimiser.update(rates, first + i, gradient, moments, weights))

        return jax.lax.fori_loop(0, count, step, state)  # type: ignore[no-any-return]

    def measure(self, weights: Weights, train: Rows, test: Rows) -> Array:
        """Loss and rows right on each split, the weight norm, and the full gradient's norm."""
        train_score, gradient = self.objective.score_and_gradient(weights, train)
        test_score = self.objective.score(weights, test)
        norms = optax.tree.norm(weights), optax.tree.norm(gradient)
        return jnp.stack([*train_score, *test_score, *norms])


def _select(rows: Rows, batch: Array) -> Rows:
    present = (batch != PADDING).astype(rows.shares.dtype)
    return Rows(rows.operands[batch], rows.labels[batch], present / present.sum())
