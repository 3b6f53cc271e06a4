"""From a task's config to its table, within the stated limits."""

from functools import lru_cache
from typing import Any

from groklab.config.schema import TaskConfig
from groklab.errors import InputError, unknown
from groklab.tasks.families import FAMILIES, Family, Size
from groklab.tasks.table import Table, training_rows

MAX_ROWS = 4_000_000


def _family(task: TaskConfig) -> Family:
    if task.name not in FAMILIES:
        raise unknown("task.name", task.name, FAMILIES)
    return FAMILIES[task.name]


@lru_cache(maxsize=1024)
def checked_size(task: TaskConfig) -> Size:
    """The size of a task that can be trained. It builds nothing, so a refusal is immediate."""
    size = _family(task).size(task)
    if size.rows > MAX_ROWS:
        raise InputError(
            f"{task.name} with {_size_settings(task)} has {size.rows:,} rows, "
            f"over the limit of {MAX_ROWS:,}."
        )
    train = training_rows(size.rows, task.train_fraction)
    if not 0 < train < size.rows:
        raise InputError(
            f"task.train_fraction={task.train_fraction} leaves the "
            f"{'test' if train else 'training'} split of {size.rows:,} rows empty. "
            f"It must be at least 1/{size.rows} and below 1."
        )
    return size


@lru_cache(maxsize=4)
def build_table(task: TaskConfig) -> Table:
    checked_size(task)
    return _family(task).table(task)


def family_rows() -> list[dict[str, Any]]:
    return [
        {"name": name, "formula": family.formula, "keys": _size_settings(TaskConfig(name=name))}
        for name, family in FAMILIES.items()
    ]


def _size_settings(task: TaskConfig) -> str:
    sizes = {k: v for k, v in task.resolved().items() if k not in ("name", "train_fraction")}
    return " ".join(f"task.{key}={value}" for key, value in sizes.items())
