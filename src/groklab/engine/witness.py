"""The witness of a registered model or optimiser: a few steps on a few fixed rows."""

import numpy as np

from groklab.config.content import Content
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import (
    Config,
    InterventionConfig,
    MeasureConfig,
    OptimizerConfig,
    TaskConfig,
    TrainConfig,
)
from groklab.engine.choosing import open_backend
from groklab.optimisers.entry import RATES
from groklab.plugins.witness import Witness, recorded
from groklab.tasks.build import whole_data
from groklab.tasks.dataset import Array, Data

ROWS = 16
STEPS = 5
PROJECTIONS = 8

_FIXED = ("lr", "warmup", "schedule", "schedule_steps", "clip", "l1", *RATES)


def has_code(config: Config) -> bool:
    return bool(config.model.plugin or config.optimizer.plugin)


def witness_config(config: Config) -> Config:
    """One for all the runs that share a model, an optimiser and data, whatever their rates."""
    defaults = vars(OptimizerConfig())
    return config.changed(
        task=config.task.model_copy(update={"train_fraction": 0.5, "train_rows": None}),
        model=config.model.model_copy(update={"init_scale": 1.0}),
        optimizer=config.optimizer.model_copy(update={key: defaults[key] for key in _FIXED}),
        train=TrainConfig(loss=config.train.loss),
        intervention=InterventionConfig(),
        measure=MeasureConfig(),
        seed=0,
        split_seed=0,
    )


def _projected(array: Array) -> Array:
    """A few numbers that almost any change to the array moves."""
    random, flat = random_state(Stream.WITNESS), np.abs(array).ravel() * np.sign(array.real).ravel()
    return np.array([flat @ random.uniform(-1, 1, flat.size) for _ in range(PROJECTIONS)])


def witness_of(config: Config) -> Witness:
    whole = whole_data(config.task)
    rows = whole.train.take(random_state(Stream.WITNESS).permutation(len(whole.x_train))[:ROWS])
    few = Content.of(f"rows of {config.id}", Data(whole.signature, rows, rows))
    backend = open_backend([config.changed(task=TaskConfig(data=few))], [None])
    start = backend.network(0)
    before = start.logits(rows.inputs)
    backend.take_steps([0], STEPS)
    after = backend.network(0).logits(rows.inputs)
    weights = np.concatenate([start.weights[name].ravel() for name in start.trained])
    parts = {"weights": weights, "outputs": before, "change": after - before}
    return {name: recorded(_projected(array)) for name, array in parts.items()}
