"""Seeded random settings of the kind that the field trains at.

Locks name this sampler by its output for a fixed seed, so that output must never change.
"""

import math
from typing import Any

from numpy.random import RandomState

from groklab.config.keys import Settings
from groklab.config.presets import PRESETS
from groklab.tasks.generator import pick

PRIMES = (11, 13, 17, 23, 29, 31, 37, 43, 53, 59, 67, 79, 97, 113)
USUAL_TASKS: dict[str, float] = {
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
SLOWEST_RATE = 4e-4  # the lr·decay that sets the budget of a run with less


def either(random: RandomState, weights: dict[Any, float]) -> Any:
    return pick(random, list(weights), list(weights.values()))


def between(random: RandomState, low: float, high: float) -> float:
    """Even on a log scale, to two digits."""
    return float(f"{math.exp(random.uniform(math.log(low), math.log(high))):.2g}")


def without_task(preset: str) -> Settings:
    return {k: v for k, v in PRESETS[preset].settings.items() if not k.startswith("task.")}


def random_fraction(random: RandomState, p: int) -> float:
    """From two thirds of about the least that addition needs, up to 0.9."""
    return between(random, min(0.6, 0.33 * (31 / p) ** 0.6), 0.9)


def random_model(random: RandomState) -> Settings:
    preset, own, _ = pick(random, MODELS, [weight for *_, weight in MODELS])
    settings = without_task(preset) | own
    scale = either(random, {1: 6, 0.5: 2.5, 0.25: 0.5, 2: 1})
    settings["model.width"] = int(settings.get("model.width", 256) * scale)
    if settings.get("model.kind") and scale < 1 and random.rand() < 0.6:
        settings["model.d_model"] = 64
    if preset != "quadratic" and random.rand() < 0.25:
        settings["model.activation"] = "relu" if "model.activation" in settings else "gelu"
    if random.rand() < 0.2:
        settings["train.batch_size"] = either(random, {64: 1, 128: 2, 256: 2, 512: 3})
    return settings | {"model.dropout": either(random, {0: 93, 0.1: 5, 0.2: 2})}


def random_rates(random: RandomState) -> Settings:
    is_usual = random.rand(2) < 0.35
    decay = 0 if random.rand() < 0.03 else between(random, 0.03, 5)
    return {
        "optimizer.lr": 0.001 if is_usual[0] else between(random, 1e-4, 1e-2),
        "optimizer.weight_decay": 1 if is_usual[1] else decay,
        "optimizer.beta2": either(random, {0.98: 6, 0.999: 4}),
        "model.init_scale": either(random, {1: 8, 0.5: 0.8, 2: 0.8, 4: 0.4}),
        "seed": int(random.randint(1_000_000)),
    }


def budgeted_rates(random: RandomState, max_steps: int) -> Settings:
    """With a budget of 30 to 100 clocks. Rates that `max_steps` cuts to under 12 are made rare."""
    while True:
        rates = random_rates(random)
        rate = rates["optimizer.lr"] * rates["optimizer.weight_decay"]
        steps = min(max_steps, pick(random, (30, 50, 100)) / max(rate, SLOWEST_RATE))
        if steps * rate >= 12 or random.rand() < 0.35:
            return rates | {"train.steps": int(float(f"{steps:.2g}"))}
