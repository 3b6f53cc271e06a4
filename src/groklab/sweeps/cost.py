"""The arithmetic in a step, and a rough time for it on the machine in docs/engine.md."""

from groklab.config.schema import Config
from groklab.engine.kernels import chosen_kernel
from groklab.engine.schedule import batch_size
from groklab.models.architecture import Architecture
from groklab.models.registry import sized
from groklab.tasks.build import outline_of

NATIVE_FLOPS = 5.5e10
PLAIN_FLOPS = 2.5e10
FLOPS_PER_PARAMETER = 100  # the optimiser


def _sizes(config: Config) -> tuple[Architecture, int, int, int]:
    """The model, and the rows in a step, in the training split and in the test split."""
    signature, train, test = outline_of(config.task)
    return sized(config.model, signature), batch_size(config.train, train) or train, train, test


def product_flops(config: Config, log_every: int) -> float:
    """Per step. A gradient costs three forward passes, and each log takes one and a test pass."""
    model, batch, train, test = _sizes(config)
    per_row, per_pass = model.entry.products(model)
    logging = (3 * train + test) * per_row + 4 * per_pass
    return 2 * (3 * (batch * per_row + per_pass) + logging / log_every)


def seconds_per_step(config: Config) -> float:
    log_every = config.train.log_every
    flops = product_flops(config, 25 if log_every == "auto" else log_every)
    flops += FLOPS_PER_PARAMETER * _sizes(config)[0].size
    speed = NATIVE_FLOPS if chosen_kernel() else PLAIN_FLOPS
    return flops / speed * (2 if config.train.precision == "float64" else 1)
