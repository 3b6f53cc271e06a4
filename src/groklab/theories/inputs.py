"""All that a theory is shown. It never sees a run, whose length alone would give t_gen away."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from groklab.config.keys import WATCHING_KEYS, flatten
from groklab.config.schema import Config
from groklab.engine.architecture import Architecture
from groklab.tasks.build import build_table
from groklab.tasks.measures import Description, describe
from groklab.tasks.table import Table, training_rows


class PilotRun(NamedTuple):
    inputs: "Inputs"
    t_gen: int | None


@dataclass(frozen=True)
class Inputs:
    config: Mapping[str, Any]  # flat keys, without the budget, the stop rule or the log grid
    task: Description
    table: Table
    parameters: int
    probe: Mapping[str, tuple[float, ...]] | None = None  # the trace's start, on a fixed grid
    pilots: tuple[PilotRun, ...] | None = None

    @classmethod
    def of(cls, config: Config) -> Self:
        settings = {k: v for k, v in flatten(config.resolved()).items() if k not in WATCHING_KEYS}
        task, table = describe(config.task), build_table(config.task)
        return cls(MappingProxyType(settings), task, table, Architecture.of(config, table).size)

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
        return bool(self.config["model.kind"] == "transformer")

    @property
    def family(self) -> str:
        keys = ("task.name", "task.rule", "task.table")
        return str(next(self.config[key] for key in keys if key in self.config))
