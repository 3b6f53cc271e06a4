"""The training loop. It advances a run by a slice of time, and hands back all of its state."""

import math
import time

import jax
import jax.numpy as jnp
import numpy as np

from groklab.config.schema import Config
from groklab.engine import schedule
from groklab.engine.architecture import Architecture
from groklab.engine.initial import initial_weights
from groklab.engine.kernels import chosen_kernel
from groklab.engine.objective import Objective, Rows
from groklab.engine.optimisers import Optimiser, rates_of
from groklab.engine.program import Program, State
from groklab.engine.provenance import provenance
from groklab.runs.checkpoint import Checkpoint
from groklab.runs.outcome import blew_up, first_step_reaching
from groklab.runs.trace import TRACE_KEYS, rounded
from groklab.tasks.build import build_table
from groklab.tasks.table import Integers, Table

STEPS_PER_CALL = 32


def advance(
    config: Config, start: Checkpoint | None = None, seconds: float = math.inf
) -> Checkpoint:
    """Train for about `seconds`. The trace does not depend on where the slices end."""
    with jax.enable_x64(config.train.precision == "float64"):
        trainer = Trainer(config, start)
        trainer.train_for(seconds)
        return trainer.checkpoint()


def rows_of(table: Table, chosen: Integers, dtype: str) -> Rows:
    shares = np.full(len(chosen), 1 / len(chosen), dtype)
    return Rows(*jax.device_put((table.operands[chosen], table.labels[chosen], shares)))


class Trainer:
    def __init__(self, config: Config, start: Checkpoint | None) -> None:
        self.config = config
        dtype = "float64" if config.train.precision == "float64" else "float32"
        table = build_table(config.task)
        split = table.split(config.task.train_fraction, config.split_seed)
        self.train, self.test = (rows_of(table, chosen, dtype) for chosen in split)
        self.rates = rates_of(config.optimizer, dtype)
        model = Architecture.of(config, table)
        program = Program(
            Objective.of(config, model, chosen_kernel()), Optimiser.of(config.optimizer)
        )
        self.kernel = program.objective.kernel

        weights = {
            name: jnp.asarray(array, dtype)
            for name, array in initial_weights(config, model).items()
        }
        moments = jax.eval_shape(program.optimiser.transform(self.rates).init, weights)
        state = State(weights, jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), moments))
        if start:
            state = jax.tree.unflatten(jax.tree.structure(state), start.arrays)
        self.state = jax.tree.map(jnp.array, state)
        self.step = start.step if start else 0
        self.seconds = start.seconds if start else 0.0
        self.trace = {key: list(start.trace[key]) if start else [] for key in TRACE_KEYS}
        self.t_gen = first_step_reaching(self.trace, "test_acc", config.train.gen_threshold)

        self._take_steps = program.compiled("take_steps", *self._step_arguments(0))
        self._measure = program.compiled("measure", self.state.weights, self.train, self.test)

    @property
    def last_step(self) -> int:
        return schedule.last_step(self.t_gen, self.config.train)

    @property
    def finished(self) -> bool:
        return self.step >= self.last_step or blew_up(self.trace)

    def train_for(self, seconds: float) -> None:
        began = time.perf_counter()
        if not self.trace["step"]:
            self._log()
        while not self.finished:
            due = schedule.next_log_step(int(self.trace["step"][-1]), self.config.train)
            due = min(due, self.last_step)
            count = min(due - self.step, STEPS_PER_CALL)
            self.state = jax.block_until_ready(self._take_steps(*self._step_arguments(count)))
            self.step += count
            if self.step == due:
                self._log()
            if time.perf_counter() - began >= seconds:
                break
        self.seconds += time.perf_counter() - began

    def checkpoint(self) -> Checkpoint:
        return Checkpoint(
            step=self.step,
            last_step=self.step if self.finished else self.last_step,
            seconds=self.seconds,
            trace=self.trace,
            provenance=provenance(self.kernel),
            arrays=[np.array(leaf) for leaf in jax.tree.leaves(self.state)],
        )

    def _step_arguments(self, count: int) -> tuple[object, ...]:
        size, rows = self.config.train.batch_size, len(self.train.labels)
        batches = None
        if size != "full" and size < rows:
            batches = np.zeros((STEPS_PER_CALL, size), np.int32)
            for i in range(count):
                batches[i] = schedule.batch_at(self.step + i, rows, size, self.config.seed)
        return self.state, self.rates, self.train, batches, np.int32(count)

    def _log(self) -> None:
        measured = self._measure(self.state.weights, self.train, self.test).tolist()
        train_loss, train_right, test_loss, test_right, weight_norm, grad_norm = measured
        point = {
            "train_loss": train_loss,
            "train_acc": train_right / len(self.train.labels),
            "test_loss": test_loss,
            "test_acc": test_right / len(self.test.labels),
            "weight_norm": weight_norm,
            "grad_norm": grad_norm,
        }
        self.trace["step"].append(self.step)
        for key, value in point.items():
            self.trace[key].append(rounded(value))
        if self.t_gen is None and self.trace["test_acc"][-1] >= self.config.train.gen_threshold:
            self.t_gen = self.step
