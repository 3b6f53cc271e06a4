"""Expands the values per key into configs, and refuses a bad one before anything trains."""

import itertools
import logging
import math
from collections.abc import Iterator
from functools import lru_cache

from groklab.config.keys import OPTIONS, flatten, to_config
from groklab.config.overrides import Axes
from groklab.config.schema import Config, ModelConfig
from groklab.errors import InputError
from groklab.models.architecture import Architecture
from groklab.tasks.build import build_table, checked_size
from groklab.tasks.families import Size

MAX_RUNS = 250_000

log = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def _check_model(model: ModelConfig, size: Size) -> None:
    Architecture.sized(model, size.positions, size.tokens, size.classes).check_size()


def _check_measures(config: Config) -> None:
    measure = config.measure
    for name in ("fourier", "spectral_entropy"):
        if getattr(measure, name) and config.model.plugin:
            raise InputError(f"measure.{name} reads inside a model, so it needs a built-in one.")
    if measure.restricted_loss and not build_table(config.task).depends_on_the_sum_alone():
        raise InputError(
            "measure.restricted_loss needs a task whose target depends on (a + b) mod p alone, "
            "such as modadd."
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


def expand(base: Axes, overrides: Axes) -> list[Config]:
    """Every distinct combination, with the last key varying fastest."""
    axes = {key: values for key, values in base.items() if key not in overrides} | overrides
    if count_runs(axes) > MAX_RUNS:
        sizes = " × ".join(f"{len(v):,} {key}" for key, v in axes.items() if len(v) > 1)
        raise InputError(
            f"The grid has {count_runs(axes):,} runs ({sizes}), over the limit of {MAX_RUNS:,}."
        )
    configs: dict[str, Config] = {}
    # An option that is set to its default is left out of the config too, and needs no warning.
    unused = {
        key
        for key, values in overrides.items()
        if key not in OPTIONS or any(v not in (OPTIONS[key], "none", "off") for v in values)
    }
    for values in itertools.product(*axes.values()):
        config = to_config(dict(zip(axes, values, strict=True)))
        _check_model(config.model, checked_size(config.task))
        _check_measures(config)
        configs.setdefault(config.id, config)
        if unused:
            unused -= flatten(config.resolved()).keys()
    for key in sorted(unused):
        log.warning("%s has no effect with these other settings, and is ignored.", key)
    late = {name: c.train.steps for c in configs.values() for name in _past_the_budget(c)}
    for name, budget in late.items():
        log.warning("%s has no effect in a run that ends at train.steps=%d.", name, budget)
    return list(configs.values())
