"""The arithmetic in a step, and a rough time for it on the machine in docs/engine.md."""

from groklab.config.schema import Config
from groklab.engine.kernels import chosen_kernel
from groklab.models.architecture import Architecture
from groklab.tasks.build import checked_size
from groklab.tasks.table import training_rows

NATIVE_FLOPS = 5.5e10
PLAIN_FLOPS = 2.5e10
FLOPS_PER_PARAMETER = 100  # the optimiser


def _products(model: Architecture) -> tuple[int, int]:
    """Multiply-adds in the dense products of a folded forward pass: per row, and per pass."""
    d, width, classes = model.d_model, model.width, model.classes
    slots = model.positions * model.tokens
    if model.kind != "transformer":
        embedding = slots * d * width * (model.kind == "embedding_mlp")
        return (model.layers - 1) * width**2 + width * classes, embedding
    tables = slots * d * d + (d + slots) * d * width
    if model.folds:
        return width * classes, tables + (d + slots + width) * d * classes
    if model.layers == 1:
        return d * (width + classes), tables
    length, block = model.positions + 1, 4 * d * d + 2 * d * width
    first, last = model.positions * d * width, block + 2 * d * d * model.positions
    return first + (model.layers - 2) * length * block + last + d * classes, tables


def _sizes(config: Config) -> tuple[Architecture, int, int, int]:
    """The model, and the rows in a step, in the training split and in the test split."""
    size = checked_size(config.task)
    model = Architecture.sized(config.model, size.positions, size.tokens, size.classes)
    train = training_rows(size.rows, config.task.train_fraction)
    batch = train if config.train.batch_size == "full" else min(train, config.train.batch_size)
    return model, batch, train, size.rows - train


def product_flops(config: Config, log_every: int) -> float:
    """Per step. A gradient costs three forward passes, and each log takes one and a test pass."""
    model, batch, train, test = _sizes(config)
    per_row, per_pass = _products(model)
    logging = (3 * train + test) * per_row + 4 * per_pass
    return 2 * (3 * (batch * per_row + per_pass) + logging / log_every)


def seconds_per_step(config: Config) -> float:
    log_every = config.train.log_every
    flops = product_flops(config, 25 if log_every == "auto" else log_every)
    flops += FLOPS_PER_PARAMETER * _sizes(config)[0].size
    speed = NATIVE_FLOPS if chosen_kernel() else PLAIN_FLOPS
    return flops / speed * (2 if config.train.precision == "float64" else 1)
