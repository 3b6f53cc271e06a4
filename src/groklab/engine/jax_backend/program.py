"""The two compiled functions of a run: take some steps, and measure."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array

from groklab.config.schema import Config
from groklab.engine.jax_backend.objective import Objective, Rows
from groklab.engine.jax_backend.update import Optimiser
from groklab.engine.schedule import PADDING
from groklab.models.layers import Weights
from groklab.optimisers.entry import Rates


class State(NamedTuple):
    weights: Weights
    optimiser: optax.OptState


@dataclass(frozen=True)
class Program:
    objective: Objective
    optimiser: Optimiser

    @classmethod
    def of(cls, config: Config, kernel: str | None) -> Self:
        return cls(Objective.of(config, kernel), Optimiser.of(config))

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
            drops = self.objective.model.dropout
            key = jax.random.fold_in(jax.random.key(rates["seed"]), first + i) if drops else None
            _, gradient = self.objective.score_and_gradient(weights, rows, key)
            return State(*self.optimiser.update(rates, first + i, gradient, moments, weights))

        return jax.lax.fori_loop(0, count, step, state)  # type: ignore[no-any-return]

    def measure(self, weights: Weights, train: Rows, test: Rows) -> Array:
        """Loss and rows right on each split, the weight norm, and the full gradient's norm."""
        train_score, gradient = self.objective.score_and_gradient(weights, train)
        test_score = self.objective.score(weights, test)
        norms = optax.tree.norm(weights), optax.tree.norm(gradient)
        return jnp.stack([*train_score, *test_score, *norms])


@dataclass(frozen=True)
class Vectorised:
    """A Program whose arguments have a leading axis of runs. All take `count` steps."""

    program: Program

    def take_steps(self, state: State, *arguments: Any) -> State:
        return jax.vmap(self.program.take_steps, (0, 0, 0, 0, 0, None))(state, *arguments)

    def measure(self, *arguments: Any) -> Array:
        return jax.vmap(self.program.measure)(*arguments)


def _select(rows: Rows, batch: Array) -> Rows:
    counted = ((rows.shares[batch] > 0).T & (batch != PADDING)).T.astype(rows.shares.dtype)
    return Rows(rows.operands[batch], rows.labels[batch], counted / counted.sum())
