"""A user's own tasks, models and optimisers.

A config carries its plug-ins with it, so workers need no registry and import nothing of the user's.
"""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from groklab.config.table_file import TableFile, table_from_rows
from groklab.errors import InputError
from groklab.plugins.fingerprint import fingerprint, is_library

NAME_KEYS = {"task": "name", "model": "kind", "optimizer": "name"}

Function = Callable[..., Any]

REGISTERED: dict[str, dict[str, Function]] = {section: {} for section in NAME_KEYS}


@dataclass(frozen=True)
class Code:
    """A function by its content."""

    sha256: str
    function: Function = field(compare=False, repr=False)

    def __str__(self) -> str:
        return f"sha256:{self.sha256}"

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        module = getattr(self.function, "__module__", "")
        if module in sys.modules and not is_library(module):
            cloudpickle.register_pickle_by_value(sys.modules[module])
        return _restored, (self.sha256, cloudpickle.dumps(self.function))


@lru_cache(maxsize=32)
def _restored(sha256: str, pickled: bytes) -> Code:
    import cloudpickle

    return Code(sha256, cloudpickle.loads(pickled))


def register(
    section: str,
    name: str,
    function: Function,
    built_in: Collection[str],
    arguments: Sequence[str] = (),
    keywords: Sequence[str] = (),
) -> None:
    """`arguments` and `keywords` name what the function will be called with."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise InputError(f"The name {name!r} must be a letter and then letters, digits, _ or -.")
    if name.lower() in built_in:
        raise InputError(f"{name} is a built-in {section}. Choose another name.")
    if not callable(function):
        raise InputError(f"The {section} {name} must be a function, not {type(function).__name__}.")
    try:
        inspect.signature(function).bind(*arguments, **dict.fromkeys(keywords))
    except (TypeError, ValueError) as error:
        call = ", ".join([*arguments, *(f"{keyword}=..." for keyword in keywords)])
        raise InputError(f"The {section} {name} must accept the call f({call}): {error}.") from None
    REGISTERED[section][name.lower()] = function


def code_of(section: str, name: str) -> Code:
    function = REGISTERED[section][name]
    return Code(fingerprint(function), function)


def table_of(name: str, p: int) -> TableFile:
    """A task's function runs here, once, and only its table travels."""
    try:
        return _table(code_of("task", name), p)
    except InputError as error:
        raise InputError(f"task.name={name} task.p={p}: {error}.") from None


@lru_cache(maxsize=64)
def _table(code: Code, p: int) -> TableFile:
    return table_from_rows(code.function(p))
