"""The copies that a store keeps of its runs' tables and data, so that it can stand alone."""

from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from groklab.config.content import Content
from groklab.errors import InputError
from groklab.files import write_atomically
from groklab.tasks.data_file import from_npz, to_npz
from groklab.tasks.dataset import Data
from groklab.tasks.table import Table
from groklab.tasks.table_file import read_table

MAX_DATA_BYTES = 50_000_000


class _Kind(NamedTuple):
    path: str
    read: Callable[[Path], Table | Data]
    encode: Callable[[Any], bytes | str | None]


def _npz_if_small(data: Data) -> bytes | None:
    size = sum(array.nbytes for array in (*data.train, *data.test))
    return to_npz(data) if size <= MAX_DATA_BYTES else None


_KINDS = {
    "table": _Kind("tables/{}.csv", read_table, Table.to_csv),
    "data": _Kind("data/{}.npz", from_npz, _npz_if_small),
}


def _path(store: Path, key: str, name: str) -> Path:
    return store / _KINDS[key].path.format(Path(name.removeprefix("sha256:")).name)


@lru_cache(maxsize=16)
def _read(path: Path, key: str) -> Table | Data:
    if not path.exists():
        raise InputError(f"The store has no copy of this run's task.{key}, which would be {path}.")
    if (found := _KINDS[key].read(path)).sha256() != path.stem:
        raise InputError(f"{path} was edited: it does not match the hash in its name.")
    return found


def attach_contents(task: dict[str, Any], store: Path) -> None:
    """Lets the hashes in a stored run's task find the store's copies."""
    for key in _KINDS.keys() & task.keys():
        path = _path(store.absolute(), key, task[key])
        task[key] = Content.stored(task[key], partial(_read, path, key))


def keep_contents(task: dict[str, Any], store: Path) -> None:
    for key in _KINDS.keys() & task.keys():
        content, path = task[key], _path(store, key, task[key])
        is_new = isinstance(content, Content) and not path.exists()
        if is_new and (encoded := _KINDS[key].encode(content.value)):
            write_atomically(path, encoded)
