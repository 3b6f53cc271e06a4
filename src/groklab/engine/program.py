"""The two compiled functions of a run: take some steps, and measure."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from groklab.engine.layers import Weights
from groklab.engine.objective import Objective, Rows
from groklab.engine.optimisers import Optimiser, Rates
from groklab.engine.schedule import PADDING


class State(NamedTuple):
    weights: Weights
    optimiser: optax.OptState


@dataclass(frozen=True)
class Program:
    objective: Objective
    optimiser: Optimiser

    def take_steps(
        self, state: State, rates: Rates, train: Rows, batches: Array | None, count: Array
    ) -> State:
        """`batches` holds the row numbers for each step, or is None for the full batch."""
        transform = self.optimiser.transform(rates)

        def step(i: Array, state: State) -> State:
            rows = train if batches is None else _select(train, batches[i])
            _, gradient = self.objective.score_and_gradient(state.weights, rows)
            updates, optimiser = transform.update(gradient, state.optimiser, state.weights)
            return State(optax.apply_updates(state.weights, updates), optimiser)

        return jax.lax.fori_loop(0, count, step, state)  # type: ignore[no-any-return]

    def measure(self, weights: Weights, train: Rows, test: Rows) -> Array:
        """Loss and rows right on each split, the weight norm, and the full gradient's norm."""
        train_score, gradient = self.objective.score_and_gradient(weights, train)
        test_score = self.objective.score(weights, test)
        norms = optax.tree.norm(weights), optax.tree.norm(gradient)
        return jnp.stack([*train_score, *test_score, *norms])

    def compiled(self, method: str, *arguments: Any) -> jax.stages.Compiled:
        """Compiles ahead of the call, which keeps compilation out of a run's `seconds`."""
        shapes, tree = jax.tree.flatten(jax.eval_shape(lambda: arguments))
        return _compile(self, method, tree, tuple(shapes))


@lru_cache(maxsize=32)
def _compile(program: Program, method: str, tree: Any, shapes: tuple[Any]) -> jax.stages.Compiled:
    in_place = ["state"] if method == "take_steps" else []
    function = jax.jit(getattr(program, method), donate_argnames=in_place)
    return function.lower(*jax.tree.unflatten(tree, shapes)).compile(_compiler_options())


@cache
def _compiler_options() -> dict[str, Any]:
    """Fused reductions halve a deep transformer's speed. A later XLA may drop the option."""
    options: dict[str, Any] = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    }
    try:
        jax.jit(lambda: 0).lower().compile(options)
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def _select(rows: Rows, batch: Array) -> Rows:
    present = (batch != PADDING).astype(rows.shares.dtype)
    return Rows(rows.operands[batch], rows.labels[batch], present / present.sum())
