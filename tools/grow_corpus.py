"""Adds runs at the field's usual settings to a store: `python -m tools.grow_corpus MINUTES`.

The runs come in a seeded order, so any start of it is a fair sample, and repeating the command
goes on from where it stopped. A run's budget depends on its settings alone, never on its curve.
"""

import math
import sys
import time
from collections.abc import Iterator
from itertools import count, islice

from numpy.random import RandomState

from groklab.api.training import configs_of, run_configs
from groklab.config.keys import Settings
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config, TaskConfig
from groklab.runs.store import writable
from groklab.studies.held_out.field_settings import (
    PRIMES,
    SLOWEST_RATE,
    USUAL_TASKS,
    either,
    random_model,
    random_rates,
)
from groklab.sweeps.cost import product_flops
from groklab.sweeps.pools import Hardware
from groklab.tasks.families import FAMILIES
from groklab.tasks.generator import Generated, new_families, pick
from groklab.tasks.relabelling import KnownFamilies

STORE = "studies/field-corpus/runs"
SEED = 4
RUNS_PER_SHAPE = 3  # they share a compiled program
RUNS_AT_ONCE = 48
GENERATED_SHARE = 0.2
# The products that a run may take, each with its weight: many cheap runs, and a few dear ones.
ALLOWANCES = {1.5e12: 80, 8e12: 16, 4e13: 4}
MIN_CLOCKS, MAX_STEPS = 12, 100_000


def _task(random: RandomState, generated: Generated | None) -> Settings:
    """The fraction starts below the one at which the rows could determine the rule."""
    p = pick(random, generated.sizes if generated else PRIMES)
    family = (
        {"task.rule": generated.rule} if generated else {"task.name": either(random, USUAL_TASKS)}
    )
    lowest = min(0.5, 0.9 * 2 * math.log(2 * p) / p)
    fraction = round(lowest + (0.9 - lowest) * random.beta(1.4, 1.6), 2)
    return family | {"task.p": p, "task.train_fraction": fraction}


def _of_one_shape(random: RandomState, generated: Generated | None) -> list[Config]:
    """A shape that its allowance cannot take far enough is drawn again."""
    allowance = either(random, ALLOWANCES)
    while True:
        shape = _task(random, generated) | random_model(random) | {"train.log_every": "8%"}
        affordable = min(MAX_STEPS, allowance / product_flops(configs_of([shape])[0], MAX_STEPS))
        runs = []
        for rates in (random_rates(random) for _ in range(4 * RUNS_PER_SHAPE)):
            clock = 1 / max(rates["optimizer.lr"] * rates["optimizer.weight_decay"], SLOWEST_RATE)
            steps = min(affordable, clock * either(random, {30: 1, 50: 1, 100: 1}))
            if steps >= MIN_CLOCKS * clock:
                runs += configs_of([shape | rates | {"train.steps": int(float(f"{steps:.2g}"))}])
        if len(runs) >= RUNS_PER_SHAPE:
            return runs[:RUNS_PER_SHAPE]


def corpus() -> Iterator[Config]:
    known = KnownFamilies(TaskConfig(name=name) for name in FAMILIES)
    families = new_families(random_state(Stream.FAMILIES, SEED), known)
    for number in count():
        random = random_state(Stream.SETTINGS, SEED, number)
        yield from _of_one_shape(
            random, next(families) if random.rand() < GENERATED_SHARE else None
        )


if __name__ == "__main__":
    deadline = time.monotonic() + 60 * float(sys.argv[1])
    missing = (config for config in corpus() if not writable(STORE).has_finished(config.id))
    while time.monotonic() < deadline:
        run_configs(list(islice(missing, RUNS_AT_ONCE)), STORE, Hardware(), False, True)
