"""The corpus's rounds for a GPU: `python -m tools.corpus_batches` trains what the store lacks.

The runs of a batch share a model and a size, and differ in task, fraction, rates and seed.
"""

from collections.abc import Iterator

from groklab.api.training import configs_of, run_configs
from groklab.config.keys import Settings
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config
from groklab.studies.held_out.field_settings import (
    USUAL_TASKS,
    budgeted_rates,
    either,
    random_fraction,
    without_task,
)
from groklab.sweeps.pools import Hardware
from tools.grow_corpus import STORE

SEED = 5
WATCH = {"train.log_every": "10%"}

PRE, TORCH = "model.norm=pre", "model.norm=pre model.init=torch"
GROKFAST = "model.norm=pre model.activation=gelu model.bias=true"
PLAIN = "model.activation=relu model.init=torch optimizer.decay_biases=true"

# A preset, what differs from it, the longest budget, and for each p the number of runs.
DESIGN: list[tuple[str, str, int, dict[int, int]]] = [
    ("embedding-mlp", "", 50_000, {97: 32, 59: 64, 29: 64, 113: 32, 43: 64, 79: 32, 19: 32}),
    ("transformer", "", 30_000, {113: 16, 59: 16, 97: 16, 31: 32, 43: 32, 79: 8, 19: 32}),
    ("transformer", PRE, 30_000, {97: 16, 53: 16, 29: 32, 113: 8}),
    ("power", "", 20_000, {97: 32, 59: 16, 37: 16}),
    ("transformer", TORCH, 30_000, {97: 16, 37: 32, 67: 16}),
    ("power", GROKFAST, 20_000, {97: 32, 47: 16, 113: 8}),
    ("mlp", "", 50_000, {97: 32, 53: 32, 29: 32}),
    ("embedding-mlp", PLAIN, 40_000, {97: 32, 47: 32}),
    ("transformer", f"{TORCH} train.batch_size=512", 25_000, {97: 32, 53: 16}),
    ("embedding-mlp", "train.batch_size=512 model.width=512", 30_000, {97: 32}),
    ("transformer", "train.batch_size=512", 25_000, {97: 32}),
    ("transformer", "model.norm=post model.init=torch", 25_000, {59: 16}),
    ("power", "model.dropout=0.1 task.train_fraction=0.5 task.name=modadd", 15_000, {97: 8}),
    ("power", f"{GROKFAST} train.batch_size=full", 15_000, {53: 8}),
    ("transformer", "model.layers=2", 20_000, {47: 8}),
    ("embedding-mlp", "model.layers=2", 30_000, {67: 32}),
    ("embedding-mlp", "model.width=128", 40_000, {67: 32}),
    ("quadratic", "", 20_000, {97: 16}),
]


def batch(preset: str, own: str, max_steps: int, p: int, runs: int, *key: int) -> list[Config]:
    random = random_state(Stream.SETTINGS, SEED, *key)

    def run() -> Config:
        task: Settings = {"task.name": either(random, USUAL_TASKS), "task.p": p}
        task["task.train_fraction"] = random_fraction(random, p)
        fixed = dict(pair.split("=") for pair in own.split())
        rates = budgeted_rates(random, max_steps)
        return configs_of([without_task(preset) | task | rates | WATCH | fixed])[0]

    return [run() for _ in range(runs)]


def batches() -> Iterator[list[Config]]:
    """Each model at its first size, then each at its second, and so on."""
    for turn in range(max(len(sizes) for *_, sizes in DESIGN)):
        for number, (preset, own, max_steps, sizes) in enumerate(DESIGN):
            for p, runs in list(sizes.items())[turn : turn + 1]:
                yield batch(preset, own, max_steps, p, runs, number, p)


if __name__ == "__main__":
    configs = [config for runs in batches() for config in runs]
    run_configs(configs, STORE, Hardware(device="gpu"), False, True)
