"""Expands the values per key into configs, and refuses a bad one before anything trains."""

import itertools
import logging
import math
from collections.abc import Iterator
from functools import lru_cache

from groklab.config.keys import OPTIONS, Settings
from groklab.config.overrides import Axes
from groklab.config.schema import Config, ModelConfig
from groklab.errors import InputError
from groklab.grids.resolving import lenient_config
from groklab.grids.sources import forget_sources
from groklab.models.architecture import ModelEntry
from groklab.models.registry import sized
from groklab.optimisers.registry import optimiser_of
from groklab.tasks.build import build_table, is_dataset, outline_of
from groklab.tasks.dataset import Signature

MAX_RUNS = 250_000

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def _checked_entry(model: ModelConfig, signature: Signature) -> ModelEntry:
    architecture = sized(model, signature)
    architecture.check()
    return architecture.entry


def _uses_kernel(config: Config) -> bool:
    model = sized(config.model, outline_of(config.task).signature)
    return model.can_use_kernel and bool(optimiser_of(config.optimizer).optax)


def _check(config: Config) -> None:
    signature, measure = outline_of(config.task).signature, config.measure
    entry = _checked_entry(config.model, signature)
    if measure.fourier and not entry.embedding:
        raise InputError("measure.fourier reads an embedding, so it needs a built-in token model.")
    if measure.spectral_entropy and config.model.plugin:
        raise InputError(
            "measure.spectral_entropy reads inside a model, so it needs a built-in one."
        )
    if measure.restricted_loss and (
        is_dataset(config.task) or not build_table(config.task).depends_on_the_sum_alone()
    ):
        raise InputError(
            "measure.restricted_loss needs a task whose target depends on (a + b) mod p alone, "
            "such as modadd."
        )
    if config.train.precision == "bfloat16" and not _uses_kernel(config):
        raise InputError(
            "train.precision=bfloat16 is the kernel's, and this run would not use the kernel. "
            "It needs a built-in token model without dropout, and no PyTorch optimiser."
        )
    if config.intervention.label_noise and signature.regression:
        raise InputError("intervention.label_noise changes classes, and these targets are numbers.")
    if config.intervention.decay is not None and "weight_decay" not in config.optimizer.uses:
        raise InputError(
            f"intervention.decay needs an optimiser that takes weight_decay, and "
            f"{config.optimizer.name} does not."
        )
    if "schedule" in (rates := config.optimizer.resolved()) and (
        rates["warmup"] >= rates["schedule_steps"]
    ):
        raise InputError(
            f"optimizer.warmup={rates['warmup']} must be below the schedule's length, which "
            f"includes it: optimizer.schedule_steps={rates['schedule_steps']}."
        )


def _past_the_budget(config: Config) -> Iterator[str]:
    """The settings that name a step which the run never reaches."""
    budget, change = config.train.steps, config.intervention
    if change.norm is not None and change.norm_from > budget:
        yield f"intervention.norm_from={change.norm_from}"
    if change.decay is not None and change.decay_from >= budget:
        yield f"intervention.decay_from={change.decay_from}"
    labels = (config.measure.save_weights or "").split()
    if late := [label for label in labels if label.isdigit() and int(label) > budget]:
        yield f"measure.save_weights={','.join(late)}"


def count_runs(axes: Axes) -> int:
    return math.prod(map(len, axes.values()))


def combinations(axes: Axes) -> Iterator[Settings]:
    """With the last key varying fastest."""
    if count_runs(axes) > MAX_RUNS:
        sizes = " × ".join(f"{len(v):,} {key}" for key, v in axes.items() if len(v) > 1)
        raise InputError(
            f"The grid has {count_runs(axes):,} runs ({sizes}), over the limit of {MAX_RUNS:,}."
        )
    return (dict(zip(axes, row, strict=True)) for row in itertools.product(*axes.values()))


def expand(base: Axes, overrides: Axes, *, keep_failed: bool = False) -> list[Config]:
    """A config for every distinct combination.

    With `keep_failed`, a task whose data cannot be had is refused only if every task is such.
    """
    forget_sources()
    axes = {key: values for key, values in base.items() if key not in overrides} | overrides
    grid = combinations(axes)
    configs: dict[str, Config] = {}
    # An option that is set to its default is left out of the config too, and needs no warning.
    unused = {
        key
        for key, values in overrides.items()
        if key not in OPTIONS or any(v not in (OPTIONS[key], "none", "off") for v in values)
    }
    for config in map(lenient_config, grid):
        if not config.task.failure:
            _check(config)
        elif not keep_failed:
            raise InputError(config.task.failure)
        configs.setdefault(config.id, config)
        if unused:
            unused -= config.settings.keys()
    failures = [config.task.failure for config in configs.values()]
    if all(failures):
        raise InputError(failures[0])
    for key in sorted(unused):
        log.warning("%s has no effect with these other settings, and is ignored.", key)
    late = {name: c.train.steps for c in configs.values() for name in _past_the_budget(c)}
    for name, budget in late.items():
        log.warning("%s has no effect in a run that ends at train.steps=%d.", name, budget)
    return list(configs.values())
