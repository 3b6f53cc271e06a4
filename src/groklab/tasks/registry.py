"""The values of task.name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass

from groklab.config.entries import (
    Entry,
    Function,
    Registry,
    options_of,
    parameters_of,
    require_call,
)
from groklab.config.schema import TaskConfig
from groklab.tasks import numeric
from groklab.tasks.dataset import Data
from groklab.tasks.families import FAMILIES, Family, Size
from groklab.tasks.table import Table


@dataclass(frozen=True, kw_only=True, eq=False)
class TaskEntry(Entry):
    formula: str = ""
    make: Callable[[TaskConfig], Table | Data] | None = None  # a plug-in's data comes in its config
    size: Callable[[TaskConfig], Size] | None = None  # a table's, without building it
    if_rows: "TaskEntry | None" = None  # how to call it instead, if it turns out to give a table


def _family_entry(family: Family) -> TaskEntry:
    return TaskEntry(keys=family.keys, formula=family.formula, make=family.table, size=family.size)


def plugin_task(function: Function) -> TaskEntry:
    """Its first argument is task.p if it is called p or has no default, or if it yields rows."""
    parameters = parameters_of(function)
    first = parameters[0] if parameters else None
    takes_p = (
        first is not None
        and first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD, first.VAR_POSITIONAL)
        and (
            first.name == "p"
            or first.default is first.empty
            or inspect.isgeneratorfunction(function)
        )
    )
    require_call(function, ["p"] * takes_p)
    with_p = TaskEntry(keys=("p",), options=options_of("task", parameters[1:]), plugin=function)
    if takes_p:
        return with_p
    could_be_p = first and first.kind is not first.KEYWORD_ONLY and type(first.default) is int
    options = options_of("task", parameters)
    return TaskEntry(
        keys=(), options=options, plugin=function, if_rows=with_p if could_be_p else None
    )


TASKS = Registry(
    "task",
    {
        **{name: _family_entry(family) for name, family in FAMILIES.items()},
        "mnist": TaskEntry(keys=(), formula="5,000 of MNIST's digits", make=numeric.mnist),
        "teacher": TaskEntry(
            keys=("rows",),
            options={"inputs": 5, "hidden": 100, "outputs": 5},
            formula="regress a random tanh network on Gaussian inputs",
            make=numeric.teacher,
        ),
    },
    plugin_task,
)
