"""Trains runs of one shape side by side under vmap, which is what keeps a GPU busy."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from groklab.config.schema import Config
from groklab.engine.jax_backend.compiling import compiled
from groklab.engine.jax_backend.program import Program, State
from groklab.engine.loop import Trainer, advance
from groklab.runs.checkpoint import Checkpoint

MEMORY_SHARE = 0.7  # the rest is for the allocator's gaps, and for tuning products
COPIES_OF_STATE = 2  # beside the batch's own: each trainer's, and one in the making


@dataclass(frozen=True)
class Together:
    """A Program whose arguments have a leading axis of runs. All take `count` steps."""

    program: Program

    def take_steps(self, state: State, *arguments: Any) -> State:
        return jax.vmap(self.program.take_steps, (0, 0, 0, 0, 0, None))(state, *arguments)

    def measure(self, *arguments: Any) -> Array:
        return jax.vmap(self.program.measure)(*arguments)


def advance_together(
    runs: Sequence[tuple[Config, Checkpoint | None]], seconds: float
) -> list[Checkpoint]:
    """Advances as many of the runs as fit in memory, from the first, for about `seconds`."""
    if len(runs) == 1:
        return [advance(*runs[0], seconds)]
    with jax.enable_x64(runs[0][0].train.precision == "float64"):
        first = Trainer(*runs[0])
        trainers = [first, *(Trainer(*run) for run in runs[1 : _capacity(first, len(runs))])]
        while live := [trainer for trainer in trainers if not trainer.finished]:
            seconds -= _Batch(live).train_until_half_finish(seconds)
            if seconds <= 0:
                break
        return [trainer.checkpoint() for trainer in trainers]


def memory_limit() -> int | None:
    """A CPU reports none."""
    return (jax.devices()[0].memory_stats() or {}).get("bytes_limit")


def _capacity(trainer: Trainer, wanted: int) -> int:
    if not (limit := memory_limit()):
        return wanted
    alone = _Batch([trainer])
    uses: list[Any] = [program.memory_analysis() for program in (alone.take_steps, alone.measure)]
    per_run = max(use.temp_size_in_bytes + use.argument_size_in_bytes for use in uses)
    per_run += COPIES_OF_STATE * sum(leaf.nbytes for leaf in jax.tree.leaves(trainer.state))
    return max(1, int(MEMORY_SHARE * limit / per_run))


def _stacked(trees: Sequence[Any], stack: Any = jnp.stack) -> Any:
    return jax.tree.map(lambda *leaves: stack(leaves), *trees)


class _Batch:
    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers
        self.state, self.rates, self.train, self.test = _stacked(
            [(t.state, t.rates, t.train, t.test) for t in trainers]
        )
        together = Together(trainers[0].program)
        self.take_steps = compiled(together.take_steps, *self._step_arguments(0))
        self.measure = compiled(together.measure, self.state.weights, self.train, self.test)

    def train_until_half_finish(self, seconds: float) -> float:
        """A finished run's lane idles until then, since each new size is a new program."""
        live, spent = dict(enumerate(self.trainers)), 0.0
        while len(live) > len(self.trainers) // 2:
            began = time.perf_counter()
            count = min(trainer.steps_to_next_stop for trainer in live.values())
            self.state = jax.block_until_ready(self.take_steps(*self._step_arguments(count)))
            for trainer in live.values():
                trainer.step += count
            if due := [lane for lane, trainer in live.items() if trainer.log_is_due]:
                measured = self.measure(self.state.weights, self.train, self.test).tolist()
                for lane in due:
                    live[lane].log(measured[lane])
            elapsed = time.perf_counter() - began
            spent += elapsed
            for trainer in live.values():
                trainer.seconds += elapsed / len(live)
            for lane in [lane for lane in due if live[lane].finished]:
                live.pop(lane).state = jax.tree.map(itemgetter(lane), self.state)
            if count and spent >= seconds:
                break
        for lane, trainer in live.items():
            trainer.state = jax.tree.map(itemgetter(lane), self.state)
        return spent

    def _step_arguments(self, count: int) -> tuple[Any, ...]:
        own = _stacked([(t.batches(count), np.int32(t.step)) for t in self.trainers], np.stack)
        return self.state, self.rates, self.train, *own, np.int32(count)
