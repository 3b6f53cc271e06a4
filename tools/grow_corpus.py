"""Adds runs at the field's usual settings to a store: `python -m tools.grow_corpus MINUTES`.

The runs come in a seeded order, so any start of it is a fair sample, and repeating the command
goes on from where it stopped. A run's budget depends on its settings alone, never on its curve.
"""

import math
import sys
import time
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

from numpy.random import RandomState

from groklab.api.training import configs_of, run_configs
from groklab.config.keys import Settings
from groklab.config.presets import PRESETS
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config, TaskConfig
from groklab.runs.store import writable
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
PRIMES = (11, 13, 17, 23, 29, 31, 37, 43, 53, 59, 67, 79, 97, 113)
NAMED = {
    "modadd": 45,
    "modsub": 10,
    "modmul": 10,
    "moddiv": 15,
    "modsq": 4,
    "modquad": 2,
    "modcube": 2,
    "modsum2": 2,
}
MODELS: list[tuple[str, Settings, float]] = [
    ("embedding-mlp", {}, 24),
    ("embedding-mlp", {"model.layers": 2}, 2),
    ("transformer", {}, 22),
    ("transformer", {"model.norm": "pre"}, 12),
    ("transformer", {"model.norm": "pre", "model.init": "torch"}, 4),
    ("transformer", {"model.norm": "post", "model.init": "torch"}, 4),
    ("power", {}, 10),
    ("power", {"model.norm": "pre"}, 4),
    ("mlp", {}, 14),
    ("quadratic", {}, 4),
]
# The products that a run may take, each with its weight: many cheap runs, and a few dear ones.
ALLOWANCES = {1.5e12: 80, 8e12: 16, 4e13: 4}
MIN_CLOCKS, MAX_STEPS = 12, 100_000
SLOWEST_RATE = 4e-4  # the lr·decay that sets the budget of a run with less


def _either(random: RandomState, weights: dict[Any, float]) -> Any:
    return pick(random, list(weights), list(weights.values()))


def _between(random: RandomState, low: float, high: float) -> float:
    return float(f"{math.exp(random.uniform(math.log(low), math.log(high))):.2g}")


def _task(random: RandomState, generated: Generated | None) -> Settings:
    """The fraction starts below the one at which the rows could determine the rule."""
    p = pick(random, generated.sizes if generated else PRIMES)
    family = {"task.rule": generated.rule} if generated else {"task.name": _either(random, NAMED)}
    lowest = min(0.5, 0.9 * 2 * math.log(2 * p) / p)
    fraction = round(lowest + (0.9 - lowest) * random.beta(1.4, 1.6), 2)
    return family | {"task.p": p, "task.train_fraction": fraction}


def _model(random: RandomState) -> Settings:
    preset, own, _ = pick(random, MODELS, [weight for *_, weight in MODELS])
    settings = {
        k: v for k, v in PRESETS[preset].settings.items() if not k.startswith("task.")
    } | own
    scale = _either(random, {1: 6, 0.5: 2.5, 0.25: 0.5, 2: 1})
    settings["model.width"] = int(settings.get("model.width", 256) * scale)
    if settings.get("model.kind") and scale < 1 and random.rand() < 0.6:
        settings["model.d_model"] = 64
    if preset != "quadratic" and random.rand() < 0.25:
        settings["model.activation"] = "relu" if "model.activation" in settings else "gelu"
    if random.rand() < 0.2:
        settings["train.batch_size"] = _either(random, {64: 1, 128: 2, 256: 2, 512: 3})
    return settings | {"model.dropout": _either(random, {0: 93, 0.1: 5, 0.2: 2})}


def _rates(random: RandomState) -> Settings:
    is_usual = random.rand(2) < 0.35
    decay = 0 if random.rand() < 0.03 else _between(random, 0.03, 5)
    return {
        "optimizer.lr": 0.001 if is_usual[0] else _between(random, 1e-4, 1e-2),
        "optimizer.weight_decay": 1 if is_usual[1] else decay,
        "optimizer.beta2": _either(random, {0.98: 6, 0.999: 4}),
        "model.init_scale": _either(random, {1: 8, 0.5: 0.8, 2: 0.8, 4: 0.4}),
        "seed": int(random.randint(1_000_000)),
    }


def _of_one_shape(random: RandomState, generated: Generated | None) -> list[Config]:
    """A shape that its allowance cannot take far enough is drawn again."""
    allowance = _either(random, ALLOWANCES)
    while True:
        shape = _task(random, generated) | _model(random) | {"train.log_every": "8%"}
        affordable = min(MAX_STEPS, allowance / product_flops(configs_of([shape])[0], MAX_STEPS))
        runs = []
        for rates in (_rates(random) for _ in range(4 * RUNS_PER_SHAPE)):
            clock = 1 / max(rates["optimizer.lr"] * rates["optimizer.weight_decay"], SLOWEST_RATE)
            steps = min(affordable, clock * _either(random, {30: 1, 50: 1, 100: 1}))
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
