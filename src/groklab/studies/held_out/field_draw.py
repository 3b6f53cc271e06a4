"""Held-out runs at the field's settings: new configs of the usual tasks, and new families.

Locks name this sampler by its output for a fixed seed, so that output must never change.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from numpy.random import RandomState

from groklab.config.keys import Settings
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import TaskConfig
from groklab.files import digest
from groklab.studies.held_out.field_settings import (
    PRIMES,
    Rates,
    budgeted_rates,
    common_rates,
    common_shape,
    random_shape,
    usual_task,
)
from groklab.studies.protocol.schema import Draw, FieldDraw
from groklab.tasks.families import FAMILIES
from groklab.tasks.generator import new_families
from groklab.tasks.relabelling import KnownFamilies
from groklab.tasks.rule import operands_of

RUNS_PER_SHAPE = 2  # they share a compiled program
MIN_STEPS, MAX_STEPS = 3000, 100_000


def _step_seconds(shape: Settings) -> float:
    """On a core of 100 GFLOP/s. `sweeps.cost` is finer, but may change, and a draw may not."""
    operands = len(operands_of(shape["task.rule"])) if "task.rule" in shape else 2
    rows = shape["task.p"] ** operands * shape["task.train_fraction"]
    rows = min(rows, shape.get("train.batch_size", rows))
    per_row = 1.0
    if shape.get("model.kind") == "transformer":
        per_row = 7.0 if "model.norm" in shape else 3.5
    per_row *= shape.get("model.layers", 1) ** 1.5 * (4 if shape.get("model.dropout") else 1)
    return float(1.5e-4 + 1e-6 * per_row * rows * shape.get("model.width", 256) / 512)


def _runs(
    random: RandomState, shape_of: Callable[[], Settings], rates_of: Rates, seconds: float
) -> Iterator[Settings]:
    """Without end. A shape that `seconds` cannot take far enough is drawn again."""
    while True:
        shape = shape_of()
        if (steps := min(int(seconds / _step_seconds(shape)), MAX_STEPS)) >= MIN_STEPS:
            yield from (shape | rates_of(random, steps) for _ in range(RUNS_PER_SHAPE))


def field_runs(
    plan: Draw, seed: Sequence[int], fitted_families: Iterable[str]
) -> dict[str, list[Settings]]:
    """Half of the known runs lie where the field's crowd, and half range over all settings."""
    assert plan.field
    random, seconds = random_state(Stream.SETTINGS, *seed), plan.field.run_seconds
    new_seconds = plan.field.new_run_seconds or seconds

    def varied(
        family: Callable[[], Settings], sizes: Sequence[int], seconds: float
    ) -> Iterator[Settings]:
        return _runs(random, lambda: random_shape(random, family(), sizes), budgeted_rates, seconds)

    half = plan.field.known_runs // 2
    known = list(islice(_runs(random, lambda: common_shape(random), common_rates, seconds), half))
    usual = varied(lambda: usual_task(random), PRIMES, seconds)
    known += islice(usual, plan.field.known_runs - half)
    tasks = [TaskConfig(name=name) for name in FAMILIES]
    tasks += [TaskConfig(rule=rule) for rule in fitted_families if rule not in FAMILIES]
    families = new_families(random_state(Stream.FAMILIES, *seed), KnownFamilies(tasks))
    new: list[Settings] = []
    for _, rule, sizes in islice(families, plan.families):
        new += islice(varied({"task.rule": rule}.copy, sizes, new_seconds), plan.runs_per_family)
    return {"all": known + new, "known": known, "new": new}


def field_fingerprint() -> str:
    plan = Draw(families=10, runs_per_family=4, field=FieldDraw(known_runs=200, run_seconds=30))
    return digest(field_runs(plan, [0], ()))
