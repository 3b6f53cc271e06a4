"""The arithmetic in a run, and about how long this machine takes over it."""

import math
import time
from functools import cache

import numpy as np
from threadpoolctl import threadpool_limits

from groklab.config.schema import Config, TrainConfig
from groklab.engine import schedule
from groklab.engine.kernels import chosen_kernel, square_into
from groklab.models.architecture import Architecture
from groklab.models.registry import sized
from groklab.tasks.build import outline_of

# Shares of the core's peak that a step reaches, and other work in flops at that rate.
NATIVE_SHARE, PLAIN_SHARE = 0.62, 0.55
NATIVE_TERM, PLAIN_TERM = 6, 80  # for each entry of a table row, and for each activation
PER_PARAMETER = 200  # the optimiser, and copies
PER_STEP, PER_LOG = 2e6, 2e7

THREADED_SHARE = 0.8
START_SECONDS, COMPILE_SECONDS_PER_ARRAY = 2.0, 0.2  # between a cached program and a new one


@cache
def peak_flops() -> float:
    """One core's rate on float32 products. It takes about 10 ms to measure."""
    size, fastest = 256, math.inf
    square, out = np.ones((2, size, size), np.float32)
    with threadpool_limits(1):
        for _ in range(20):
            began = time.perf_counter()
            square_into(square, out)
            fastest = min(fastest, time.perf_counter() - began)
    return 2 * size**3 / fastest


def _passes(config: Config) -> tuple[Architecture, list[int], list[int]]:
    """The model, and the rows of each pass in a step and in a log. A gradient counts as three."""
    signature, train, test = outline_of(config.task)
    model, batch = sized(config.model, signature), schedule.batch_size(config.train, train)
    shares_gradient = not (batch or model.dropout)
    return model, [batch or train] * 3, [test] if shares_gradient else [train] * 3 + [test]


def _flops(model: Architecture, passes: list[int]) -> int:
    per_row, per_pass = model.entry.products(model)
    return 2 * sum(rows * per_row + per_pass for rows in passes)


def product_flops(config: Config, log_every: int) -> float:
    """In the dense products of a step, with its share of a log."""
    model, step, log = _passes(config)
    return _flops(model, step) + _flops(model, log) / log_every


def _logs(train: TrainConfig, steps: int) -> int:
    if isinstance(train.log_every, int):
        return 1 + math.ceil(steps / train.log_every)
    count = step = 0
    while step < steps:
        count, step = count + 1, schedule.next_log_step(step, train)
    return 1 + count


def _is_native(model: Architecture) -> bool:
    return bool(model.can_use_kernel and chosen_kernel())


def training_seconds(config: Config, steps: int) -> float:
    """On one core, once the run's program is compiled."""
    model, step, log = _passes(config)
    is_native = _is_native(model)
    terms = (
        model.positions * (model.heads if model.entry.has_attention else 1) if model.tokens else 0
    )
    per_row = (NATIVE_TERM if is_native else PLAIN_TERM) * (terms + 2 * model.layers) * model.width

    def work(passes: list[int]) -> float:
        products = _flops(model, passes) / (NATIVE_SHARE if is_native else PLAIN_SHARE)
        return products + per_row * sum(passes)

    total = steps * (work(step) + PER_PARAMETER * model.size + PER_STEP)
    total += _logs(config.train, steps) * (work(log) + PER_LOG)
    return total / peak_flops() * (2 if config.train.precision == "float64" else 1)


def speed_up(config: Config, threads: int) -> float:
    """Only the kernel uses more than one."""
    share = THREADED_SHARE if _is_native(_passes(config)[0]) else 0
    return 1 / (1 - share + share / threads)


def start_seconds(config: Config) -> float:
    """To start a worker and compile."""
    return START_SECONDS + COMPILE_SECONDS_PER_ARRAY * len(_passes(config)[0].parameters())
