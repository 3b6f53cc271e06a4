"""Adds runs where the predictor is least sure: `python -m tools.grow_corpus MINUTES`.

Each round fits the predictor, draws configs at the field's settings, and trains those that would
most reduce its variance over all of them, for their cost. A run's budget depends on its settings
alone, never on its curve, so the choice biases no fit.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from numpy.random import RandomState

from groklab.api.training import configs_of, run_configs
from groklab.config.keys import Settings
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config, TaskConfig
from groklab.engine.schedule import last_step
from groklab.runs.store import Store
from groklab.studies.held_out.field_settings import (
    PRIMES,
    USUAL_TASKS,
    budgeted_rates,
    either,
    random_fraction,
    random_model,
    without_task,
)
from groklab.studies.protocol.folder import Folder
from groklab.sweeps.cost import start_seconds, training_seconds
from groklab.sweeps.pools import Hardware, usable_cores
from groklab.tasks.families import FAMILIES
from groklab.tasks.generator import new_families, pick
from groklab.tasks.measures import Floats
from groklab.tasks.relabelling import KnownFamilies
from groklab.theories.fitting.cases import Case, cases_of
from groklab.theories.fitting.likelihood import usable
from groklab.theories.fitting.reading import read_cases
from groklab.theories.inputs import inputs_of
from groklab.theories.learned.cure_model import CureModel, Spread, distances, matern
from groklab.theories.learned.field import FIELD, FieldFit

STORE = "studies/field-corpus/runs"
EARLIER = ("clock-1", "clock-2", "clock-corpus", "clock-3")
CANDIDATES, ROUND_MINUTES = 700, 12
GENERATED_SHARE, NEW_FAMILIES = 0.12, 12
# Seconds that a run's whole budget may take, each with its weight.
ALLOWANCES = {30: 5, 80: 4, 200: 2}
MIN_STEPS, MAX_STEPS = 2500, 100_000
NOISE = 0.05  # a run's variance, as a share of the kernel's
COST_POWER = 0.6  # below 1, or no dear run would ever be chosen
# Most published runs are of these, as they are, at one of the larger sizes.
USUAL_MODELS: list[tuple[str, Settings, float]] = [
    ("transformer", {}, 5),
    ("transformer", {"model.norm": "pre"}, 2),
    ("transformer", {"model.norm": "pre", "model.init": "torch"}, 2),
    ("embedding-mlp", {}, 4),
    ("power", {}, 2),
    ("power", {"model.norm": "pre", "model.activation": "gelu", "model.bias": True}, 2),
    ("mlp", {}, 1),
]
USUAL_SIZES = (43, 53, 59, 67, 79, 97, 97, 97, 113, 113)


def earlier_cases() -> Iterator[Case]:
    for folder in (Folder(Path("studies", name)) for name in EARLIER):
        pilots = folder.protocol.pilot_ids()
        yield from cases_of(run for run in folder.store.runs() if run.id not in pilots)


def _shapes(random: RandomState) -> Iterator[Settings]:
    known = KnownFamilies(TaskConfig(name=name) for name in FAMILIES)
    families = cycle(islice(new_families(random, known), NEW_FAMILIES))
    while True:
        task, sizes, model = (
            {"task.name": either(random, USUAL_TASKS)},
            PRIMES,
            random_model(random),
        )
        if random.rand() < GENERATED_SHARE:
            _, rule, sizes = next(families)
            task = {"task.rule": rule}
        elif random.rand() < 0.65:
            preset, own, _ = pick(random, USUAL_MODELS, [weight for *_, weight in USUAL_MODELS])
            sizes, model = USUAL_SIZES, without_task(preset) | own
        p = pick(random, sizes)
        yield task | {"task.p": p, "task.train_fraction": random_fraction(random, p)} | model


def candidates(random: RandomState) -> Iterator[Config]:
    for shape in (shape | {"train.log_every": "8%"} for shape in _shapes(random)):
        per_step = training_seconds(configs_of([shape])[0], MAX_STEPS) / MAX_STEPS
        if (steps := int(min(either(random, ALLOWANCES) / per_step, MAX_STEPS))) >= MIN_STEPS:
            yield configs_of([shape | budgeted_rates(random, steps)])[0]


def most_telling(
    known: Floats, offered: Floats, costs: Floats, worth: Floats, reach: float
) -> Iterator[int]:
    """Rows of `offered`, each the best given those before it, by a Gaussian process's variance."""

    def kernel(rows: Floats, others: Floats) -> Floats:
        return matern(distances(rows, others), reach)

    across, noise = kernel(known, offered), NOISE * np.eye(len(known))
    left = kernel(offered, offered) - across.T @ np.linalg.solve(
        kernel(known, known) + noise, across
    )
    gains = worth / costs**COST_POWER
    while gains.any():
        best = int(np.argmax(gains * np.square(left).sum(axis=0) / (left.diagonal() + NOISE)))
        left -= np.outer(left[best], left[best]) / (left[best, best] + NOISE)
        gains[best] = 0
        yield best


def _cost(config: Config, spread: Spread) -> float:
    steps, chance = config.train.steps, spread.chance(np.log10(config.train.steps))
    steps = chance * last_step(round(10**spread.location), config.train) + (1 - chance) * steps
    return start_seconds(config) + training_seconds(config, int(steps))


def _worth(config: Config, spread: Spread) -> float:
    """A run that only outlasts a short budget says little."""
    return 0.05 + spread._replace(ever=1).chance(np.log10(config.train.steps)) * spread.ever**0.5


def next_round(cases: Sequence[Case], seconds: float) -> Iterator[Config]:
    readings = usable(read_cases(FIELD, cases))
    model = CureModel(**FieldFit.fitted(FIELD, readings).model)
    offered = list(islice(candidates(random_state(Stream.SETTINGS, len(cases))), CANDIDATES))
    terms = [FIELD.terms(inputs_of(config.settings)) for config in offered]
    spreads = list(map(model.spread, terms))
    costs, worth = (np.array(list(map(f, offered, spreads))) for f in (_cost, _worth))
    known, rows = (
        np.vstack(list(map(model.rows_of, t))) for t in ([r.terms for r in readings], terms)
    )
    for place in most_telling(known, rows, costs, worth, model.reach):
        yield offered[place]
        if (seconds := seconds - costs[place]) < 0:
            return


if __name__ == "__main__":
    deadline, earlier = time.monotonic() + 60 * float(sys.argv[1]), list(earlier_cases())
    while time.monotonic() < deadline:
        cases = [*earlier, *cases_of(Store(STORE).runs())]
        chosen = list(next_round(cases, 60 * ROUND_MINUTES * usable_cores()))
        run_configs(chosen, STORE, Hardware(), False, True)
