"""All that a theory is shown. It never sees a run, whose length alone would give t_gen away."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from groklab.config.keys import KEYS, WATCHING_KEYS, Settings, flatten
from groklab.config.schema import Config, TaskConfig
from groklab.errors import InputError, Refusal
from groklab.grids.resolving import to_config
from groklab.models.registry import has_attention, sized
from groklab.runs.trace import TRACE_KEYS
from groklab.tasks.build import build_table, checked_size, is_dataset
from groklab.tasks.dataset import Signature
from groklab.tasks.measures import Description, describe
from groklab.tasks.structure import Structure, structure_of
from groklab.tasks.table import Table, training_rows


class PilotRun(NamedTuple):
    inputs: "Inputs"
    t_gen: int | None


class Known(dict[str, Any]):
    """A theory that asks for what an imported run does not state thereby refuses that run."""

    def __missing__(self, key: str) -> Any:
        if key in KEYS or key in TRACE_KEYS:
            raise Refusal(f"This run does not state {key}.")
        raise KeyError(key)


def _unstated(section: str, settings: Settings) -> tuple[Config, list[str]]:
    """A config from one section's keys, and the keys that it had to assume."""
    prefix = f"{section}."
    config = to_config({key: value for key, value in settings.items() if key.startswith(prefix)})
    used = flatten(getattr(config, section).resolved(), prefix)
    return config, [key for key in used if key not in settings]


def _parameters(settings: Settings, table: Table) -> int | None:
    try:
        config, assumed = _unstated("model", settings)
    except InputError:  # a user's own model
        return None
    signature = Signature((table.positions,), table.tokens, table.classes)
    shape_is_known = not set(assumed) - {"model.init", "model.init_scale", "model.activation"}
    return (sized(config.model, signature).size or None) if shape_is_known else None


@dataclass(frozen=True)
class Inputs:
    """What a theory's `terms` may read of a run. Its tier decides `probe` and `pilots`."""

    config: Mapping[str, Any]  # flat keys, without the budget, the stop rule or the log grid
    task: Description
    table: Table
    _parameters: int | None
    _task: TaskConfig
    probe: Mapping[str, tuple[float, ...]] | None = None  # the trace's start, on a fixed grid
    pilots: tuple[PilotRun, ...] | None = None

    @property
    def parameters(self) -> int:
        if self._parameters is None:
            raise Refusal("The size of this model is not known.")
        return self._parameters

    @property
    def has_size(self) -> bool:
        return self._parameters is not None

    @property
    def structure(self) -> Structure:
        return structure_of(self._task, self.config.get("split_seed", 0))

    @property
    def decay_rate(self) -> float:
        """lr·decay."""
        return float(self.config["optimizer.lr"] * self.config["optimizer.weight_decay"])

    @property
    def fraction(self) -> float:
        return float(self.config["task.train_fraction"])

    @property
    def training_rows(self) -> int:
        return training_rows(self.task.rows, self.fraction)

    @property
    def has_attention(self) -> bool:
        return has_attention(self.config["model.kind"])

    @property
    def family(self) -> str:
        return family_in(self.config)


def family_in(settings: Mapping[str, Any]) -> str:
    keys = ("task.name", "task.rule", "task.table")
    return str(next(settings[key] for key in keys if key in settings))


def table_rows(settings: Settings) -> int:
    """Known without building the table. Raises InputError for a dataset."""
    task = _unstated("task", settings)[0].task
    if is_dataset(task):
        raise InputError("The theories are of tables of tokens, and this is a dataset.")
    return checked_size(task).rows


def inputs_of(settings: Settings) -> Inputs:
    """The settings of an imported run may be partial."""
    config, assumed = _unstated("task", settings)
    if missing := assumed + ["model.kind"] * ("model.kind" not in settings):
        raise InputError(f"Its config does not state {', '.join(missing)}.")
    shown = Known({key: value for key, value in settings.items() if key not in WATCHING_KEYS})
    task, table = describe(config.task), build_table(config.task)
    return Inputs(MappingProxyType(shown), task, table, _parameters(settings, table), config.task)
