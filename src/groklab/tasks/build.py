"""From a task's config to its table, within the stated limits."""

from functools import lru_cache
from typing import Any

from groklab.config.plugins import REGISTERED
from groklab.config.schema import TaskConfig
from groklab.config.table_file import MAX_ROWS
from groklab.errors import InputError, unknown
from groklab.tasks.families import FAMILIES, Family, Size
from groklab.tasks.rule import operands_of, rule_table
from groklab.tasks.table import Table, training_rows


def _family(task: TaskConfig) -> Family:
    if task.name not in FAMILIES:
        raise unknown("task.name", task.name, [*FAMILIES, *REGISTERED["task"]])
    return FAMILIES[task.name]


def _check_rows(task: TaskConfig, rows: int) -> None:
    if rows > MAX_ROWS:
        name = "" if task.rule or task.table else f"{task.name} with "
        raise InputError(
            f"{name}{_size_settings(task)} has {rows:,} rows, over the limit of {MAX_ROWS:,}."
        )


@lru_cache(maxsize=64)
def _whole_table(task: TaskConfig) -> Table:
    if given := task.table or task.plugin:
        table = Table.of(given.rows[:, :-1], given.rows[:, -1])
    elif task.rule:
        _check_rows(task, task.p ** len(operands_of(task.rule)))
        table = rule_table(task.rule, task.p)
    else:
        _check_rows(task, _family(task).size(task).rows)
        table = _family(task).table(task)
    if table.classes < 2:
        raise InputError(f"{_size_settings(task)} has the same target in every row.")
    return table


def build_table(task: TaskConfig) -> Table:
    return _whole_table(task.model_copy(update={"train_fraction": 0.5}))


@lru_cache(maxsize=1024)
def checked_size(task: TaskConfig) -> Size:
    """The size of a task that can be trained. A family's is known without building its table."""
    if task.rule or task.table or task.plugin:
        table = build_table(task)
        size = Size(table.rows, table.positions, table.tokens, table.classes)
    else:
        size = _family(task).size(task)
    _check_rows(task, size.rows)
    train = training_rows(size.rows, task.train_fraction)
    if not 0 < train < size.rows:
        raise InputError(
            f"task.train_fraction={task.train_fraction} leaves the "
            f"{'test' if train else 'training'} split of {size.rows:,} rows empty. "
            f"It must be at least 1/{size.rows} and below 1."
        )
    return size


def family_rows() -> list[dict[str, Any]]:
    return [
        {"name": name, "formula": family.formula, "keys": _size_settings(TaskConfig(name=name))}
        for name, family in FAMILIES.items()
    ]


def _size_settings(task: TaskConfig) -> str:
    sizes = {k: v for k, v in task.resolved().items() if k not in ("name", "train_fraction")}
    return " ".join(f"task.{key}={value}" for key, value in sizes.items())
