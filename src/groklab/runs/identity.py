"""When two configs train the same thing, whatever they call it and however long they watch it."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from groklab.config.keys import SEED_KEYS, THRESHOLD_KEYS, WATCHING_KEYS, Settings, to_config
from groklab.errors import InputError
from groklab.tasks.build import build_table

Identity = frozenset[tuple[str, Any]]


def _without(settings: Settings, keys: Iterable[str]) -> Identity:
    return frozenset((key, settings[key]) for key in settings.keys() - set(keys))


@lru_cache(maxsize=1024)
def _table_name(task: Identity) -> object:
    settings = dict(task)
    if "task.table" in settings:
        return settings["task.table"]
    try:
        return f"sha256:{build_table(to_config(settings).task).sha256()}"
    except InputError:  # a stored run of a task that this release does not know
        return task


def training_identity(settings: Settings) -> Identity:
    """Equal for runs that take the same steps from the same seeds, on the same table."""
    task = {
        k: v for k, v in settings.items() if k.startswith("task.") and k != "task.train_fraction"
    }
    rest = _without(settings, [*task, *WATCHING_KEYS, *THRESHOLD_KEYS])
    return rest | {("table", _table_name(frozenset(task.items())))}


def cell_identity(settings: Settings) -> Identity:
    """The same, for any seeds."""
    return _without(dict(training_identity(settings)), SEED_KEYS)
