"""A rough time per step, on one core of the machine in docs/engine.md."""

from groklab.config.schema import Config
from groklab.engine.architecture import Architecture
from groklab.engine.kernels import chosen_kernel
from groklab.tasks.build import checked_size
from groklab.tasks.table import training_rows

NATIVE_FLOPS = 9e10
PLAIN_FLOPS = 5e10
FLOPS_PER_PARAMETER = 500  # the fold and the optimiser


def seconds_per_step(config: Config) -> float:
    size = checked_size(config.task)
    model = Architecture.sized(config.model, size.positions, size.tokens, size.classes)
    rows = training_rows(size.rows, config.task.train_fraction)
    if config.train.batch_size != "full":
        rows = min(rows, config.train.batch_size)
    if model.folds:
        per_row = model.width * model.classes
    else:
        per_row = model.size * (size.positions if model.kind == "transformer" else 1)
    flops = 6 * rows * per_row + FLOPS_PER_PARAMETER * model.size
    speed = NATIVE_FLOPS if model.folds and chosen_kernel() else PLAIN_FLOPS
    return flops / speed * (2 if config.train.precision == "float64" else 1)
