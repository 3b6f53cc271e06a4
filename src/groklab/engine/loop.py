"""The training loop. It advances a run by a slice of time, and hands back all of its state."""

import math
import time
from functools import cached_property
from typing import Any

import jax
import numpy as np

from groklab.config.schema import Config
from groklab.engine import schedule
from groklab.engine.forward import starting_weights
from groklab.engine.jax_backend.compiling import compiled
from groklab.engine.jax_backend.objective import Objective, Rows
from groklab.engine.jax_backend.program import Program, State
from groklab.engine.jax_backend.update import Optimiser, rates_of
from groklab.engine.kernels import chosen_kernel
from groklab.engine.progress_measures import ProgressMeasures
from groklab.engine.provenance import CPU, provenance
from groklab.models.architecture import Architecture
from groklab.runs.checkpoint import Arrays, Checkpoint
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
        if trainer.finished and trainer.awaits_key_frequencies:
            # Restricted loss needs the final model's frequencies, so the run is replayed.
            replay = Trainer(config, None, trainer.final_key_frequencies())
            replay.saved_weights = trainer.saved_weights
            replay.train_for(seconds)
            trainer = replay
        return trainer.checkpoint()


def _device() -> str:
    device = jax.devices()[0]
    return f"{device.platform} ({device.device_kind})" if device.platform != "cpu" else CPU


def _other_hardware(start: Checkpoint, here: dict[str, Any]) -> str | None:
    """It rounds differently, so the trace is then that of no unbroken run."""
    then, now = (f"{p['device']}, kernel {p['kernel']}" for p in (start.provenance, here))
    return then if then != now else None


def rows_of(table: Table, chosen: Integers, dtype: str) -> Rows:
    shares = np.full(len(chosen), 1 / len(chosen), dtype)
    return Rows(*jax.device_put((table.operands[chosen], table.labels[chosen], shares)))


class Trainer:
    def __init__(
        self, config: Config, start: Checkpoint | None, key_frequencies: list[int] | None = None
    ) -> None:
        self.config = config
        dtype = "float64" if config.train.precision == "float64" else "float32"
        table = build_table(config.task)
        train, test = table.split(config.task.train_fraction, config.split_seed)
        noisy = table.with_noise(train, config.intervention.label_noise, config.split_seed)
        self.train, self.test = rows_of(noisy, train, dtype), rows_of(table, test, dtype)
        self.rates = rates_of(config, dtype)
        model = Architecture.of(config, table)
        self.program = Program(Objective.of(config, model, chosen_kernel()), Optimiser.of(config))

        weights = jax.tree.map(lambda w: w.astype(dtype), starting_weights(config, model))
        state = State(weights, self.program.optimiser.start(self.rates, weights))
        if start:
            state = jax.tree.unflatten(jax.tree.structure(state), start.arrays)
            key_frequencies = start.provenance.get("key_frequencies")
        self.state = jax.device_put(jax.tree.map(np.array, state), may_alias=False)
        self.provenance = provenance(self.program.objective.kernel, _device())
        if start and (
            began := start.provenance.get("began_on") or _other_hardware(start, self.provenance)
        ):
            self.provenance = self.provenance | {"began_on": began}
        self.step = start.step if start else 0
        self.seconds = start.seconds if start else 0.0
        logged = start.trace if start else dict.fromkeys(TRACE_KEYS, ())
        self.trace = {key: list(column) for key, column in logged.items()}
        self.thresholds = {
            "mem": ("train_acc", config.train.mem_threshold),
            "gen": ("test_acc", config.train.gen_threshold),
        }
        self.reached = {
            name: first_step_reaching(self.trace, *rule) for name, rule in self.thresholds.items()
        }
        self.save_at = set((config.measure.save_weights or "").split())
        self.saved_weights: dict[str, Arrays] = {}

        self.key_frequencies = key_frequencies
        self.measures = ProgressMeasures(model, config.measure)
        self._measure_more = None
        if config.measure.adds_columns:
            self.grid = rows_of(table, np.arange(table.rows), dtype)
            self.keys = np.isin(np.arange(table.tokens // 2 + 1), key_frequencies or [])
            self._measure_more = compiled(self.measures.measure, *self._measure_arguments())

    @property
    def last_step(self) -> int:
        return schedule.last_step(self.reached["gen"], self.config.train)

    @property
    def finished(self) -> bool:
        return self.step >= self.last_step or (bool(self.trace["step"]) and blew_up(self.trace))

    @property
    def awaits_key_frequencies(self) -> bool:
        return self.config.measure.restricted_loss and self.key_frequencies is None

    def final_key_frequencies(self) -> list[int]:
        return self.measures.key_frequencies(self.state.weights, self.grid)

    @property
    def log_is_due(self) -> bool:
        return self.step == self._next_log_step

    @property
    def _next_log_step(self) -> int:
        if not self.trace["step"]:
            return 0
        due = schedule.next_log_step(int(self.trace["step"][-1]), self.config.train)
        return min(due, self.last_step)

    @property
    def steps_to_next_stop(self) -> int:
        saves = (int(label) - self.step for label in self.save_at if label.isdigit())
        return min(self._next_log_step - self.step, STEPS_PER_CALL, *(s for s in saves if s > 0))

    def train_for(self, seconds: float) -> None:
        take_steps, measure = self._programs
        began = time.perf_counter()
        while not self.finished:
            if count := self.steps_to_next_stop:
                self.state = jax.block_until_ready(take_steps(*self._step_arguments(count)))
                self.step += count
            self._save_weights(str(self.step))
            if self.log_is_due:
                self.log(measure(self.state.weights, self.train, self.test).tolist())
            if count and time.perf_counter() - began >= seconds:
                break
        if self.finished:
            self._save_weights("end")
        self.seconds += time.perf_counter() - began

    @cached_property
    def _programs(self) -> tuple[jax.stages.Compiled, jax.stages.Compiled]:
        take_steps = compiled(self.program.take_steps, *self._step_arguments(0))
        return take_steps, compiled(self.program.measure, self.state.weights, self.train, self.test)

    def checkpoint(self) -> Checkpoint:
        keys = {} if self.key_frequencies is None else {"key_frequencies": self.key_frequencies}
        return Checkpoint(
            step=self.step,
            last_step=self.step if self.finished else self.last_step,
            seconds=self.seconds,
            trace=self.trace,
            provenance=self.provenance | keys,
            arrays=[np.array(leaf) for leaf in jax.tree.leaves(self.state)],
            saved_weights=self.saved_weights,
        )

    def batches(self, count: int) -> Integers | None:
        """The row numbers for each of the next steps, or None for the full batch."""
        size, rows = self.config.train.batch_size, len(self.train.labels)
        if size == "full" or size >= rows:
            return None
        batches = np.zeros((STEPS_PER_CALL, size), np.int32)
        for i in range(count):
            batches[i] = schedule.batch_at(self.step + i, rows, size, self.config.seed)
        return batches

    def _step_arguments(self, count: int) -> tuple[object, ...]:
        steps = np.int32(self.step), np.int32(count)
        return self.state, self.rates, self.train, self.batches(count), *steps

    def _measure_arguments(self) -> tuple[Any, ...]:
        return self.state.weights, self.train, self.grid, self.keys

    def _save_weights(self, label: str) -> None:
        if label in self.save_at:
            self.saved_weights[label] = jax.tree.map(np.array, self.state.weights)

    def log(self, measured: list[float]) -> None:
        """Adds what Program.measure found to the trace."""
        train_loss, train_right, test_loss, test_right, weight_norm, grad_norm = measured
        point = {
            "train_loss": train_loss,
            "train_acc": train_right / len(self.train.labels),
            "test_loss": test_loss,
            "test_acc": test_right / len(self.test.labels),
            "weight_norm": weight_norm,
            "grad_norm": grad_norm,
        }
        if self._measure_more and not self.awaits_key_frequencies:
            point |= self._measure_more(*self._measure_arguments())
        self.trace["step"].append(self.step)
        for key, value in point.items():
            self.trace.setdefault(key, []).append(rounded(float(value)))
        for name, (key, threshold) in self.thresholds.items():
            if self.reached[name] is None and self.trace[key][-1] >= threshold:
                self.reached[name] = self.step
                self._save_weights(name)
