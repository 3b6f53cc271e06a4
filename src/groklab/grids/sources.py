"""The files and plug-ins that settings name, read once however many configs name them."""

from functools import lru_cache
from pathlib import Path

from groklab.config.content import Content
from groklab.config.entries import Function, Scalar, keywords_for
from groklab.errors import InputError
from groklab.files import user_path
from groklab.plugins.calling import PluginError, blamed_on, time_limit
from groklab.plugins.fingerprint import fingerprint
from groklab.tasks.data_file import read_data
from groklab.tasks.dataset import Data, Dataset, Targets
from groklab.tasks.table_file import read_table, table_from_rows


class SourceError(InputError):
    """One task's data cannot be had, which need not stop a sweep's other tasks."""


def forget_sources() -> None:
    """Each new request reads afresh, since a file or a helper may have been edited."""
    for cached in (_file, code_of, _made):
        cached.cache_clear()


@lru_cache(maxsize=64)
def _file(key: str, name: str, targets: Targets) -> Content | InputError:
    if name.startswith("sha256:"):
        return InputError(f"{key}={name} is a hash. Give the file, or the config of a stored run.")
    path = user_path(name)
    try:
        found = read_table(path) if key == "task.table" else read_data(path, targets)
    except InputError as error:
        # A name that is mistyped is bad input, which is refused before anything trains.
        return SourceError(str(error)) if path.exists() else error
    return Content.of(found.sha256(), found)


def file_content(key: str, name: str | Path, targets: Targets) -> Content:
    if isinstance(name, Content):
        return Content.of(name.sha256, name.value)  # a stored run's is read now, to travel
    return _raised(_file(key, str(name), targets))


@lru_cache(maxsize=64)
def code_of(function: Function) -> Content:
    return Content.of(fingerprint(function), function)


@lru_cache(maxsize=64)
def _made(
    label: str, function: Function, p: tuple[int, ...], options: tuple[tuple[str, Scalar], ...]
) -> Content | InputError:
    try:
        with time_limit(label), blamed_on(label):
            made = function(*p, **keywords_for(function, dict(options)))
            found = Data.of(made) if isinstance(made, Dataset) else table_from_rows(made)
    except PluginError as error:
        return SourceError(str(error))
    return Content.of(found.sha256(), found)


def made_by(name: str, function: Function, p: int | None, options: dict[str, Scalar]) -> Content:
    """A task's function runs here, and only what it makes travels."""
    given = {"name": name, **({"p": p} if p else {}), **options}
    label = " ".join(f"task.{key}={value}" for key, value in given.items())
    return _raised(_made(label, function, (p,) if p else (), tuple(options.items())))


def _raised(found: Content | InputError) -> Content:
    if isinstance(found, InputError):
        raise found.with_traceback(None)
    return found
