"""Time per step, evaluation included, beside PyTorch on the same core. Run it with `make bench`."""

import os
import statistics
import time
from collections.abc import Callable

from groklab.sweeps.worker import ONE_CORE

os.environ.update(ONE_CORE, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])

import torch

from bench.pytorch import TorchTrainer
from groklab.api.training import configs_of
from groklab.cli.output import print_table
from groklab.config.schema import Config
from groklab.engine.kernels import chosen_kernel
from groklab.engine.loop import Trainer
from groklab.report.text import TextTable

LOG_EVERY = 25
ROUNDS = 5
SECONDS_PER_ROUND = 0.5

CASES = {
    "One-hot MLP, p=31": ["mlp"],
    "One-hot MLP, p=97": ["mlp", "task.p=97", "task.train_fraction=0.4"],
    "Transformer, p=31": ["transformer"],
    "Transformer, p=113": ["nanda"],
}

Interval = Callable[[], None]
"""Takes LOG_EVERY steps and evaluates once."""


def groklab_interval(config: Config) -> Interval:
    trainer = Trainer(config, None)
    return lambda: trainer.train_for(0)


def torch_interval(config: Config, *, compiled: bool) -> Interval:
    trainer = TorchTrainer(config, compiled=compiled)

    def interval() -> None:
        for step in range(LOG_EVERY):
            trainer.step(measure=step == 0)

    return interval


def milliseconds_per_step(interval: Interval) -> float:
    began, count = time.perf_counter(), 0
    while time.perf_counter() - began < SECONDS_PER_ROUND:
        interval()
        count += 1
    return 1000 * (time.perf_counter() - began) / (count * LOG_EVERY)


def time_case(specs: list[str]) -> list[float]:
    """Medians for eager PyTorch, compiled PyTorch and groklab, which take turns."""
    (config,) = configs_of([*specs, f"train.log_every={LOG_EVERY}", "train.stop=budget"])
    torch.compiler.reset()
    contenders = [torch_interval(config, compiled=compiled) for compiled in (False, True)]
    contenders.append(groklab_interval(config))
    for interval in contenders:
        interval()  # compiles and warms up
    rounds = [[milliseconds_per_step(interval) for interval in contenders] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    # groklab flushes denormals, so PyTorch may too: they would slow it down late in a run.
    torch.set_flush_denormal(True)
    rows = []
    for name, specs in CASES.items():
        print(f"Timing {name}")
        *pytorch, ours = times = time_case(specs)
        rows.append([name, *(f"{ms:.3g}" for ms in times), f"{min(pytorch) / ours:.1f}×"])
    note = f"Milliseconds per step. PyTorch {torch.__version__}; kernel {chosen_kernel()}."
    print_table(TextTable(["case", "eager", "compiled", "groklab", "speed-up"], rows, note))


if __name__ == "__main__":
    main()
