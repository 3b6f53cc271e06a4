"""The plain values that a user's function is given or looks up, which its source does not show."""

import contextlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import FunctionType
from typing import Any

from groklab.files import digest
from groklab.plugins.fingerprint import is_library, names_in


def _is_plain(value: Any) -> bool:
    """Lists and dicts are left out, since a function may keep its results in one."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return type(value) in (bool, int, float, str, type(None))


def _named_values(function: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(function, partial):
        yield from {"func": function.func, "args": function.args, **function.keywords}.items()
    elif isinstance(function, FunctionType) and not is_library(function.__module__):
        names = names_in(function)
        yield from ((n, value) for n, value in function.__globals__.items() if n in names)
        yield "defaults", (function.__defaults__, *(function.__kwdefaults__ or {}).items())
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            yield from inspect.getclosurevars(function).nonlocals.items()


def constants_of(function: Any) -> dict[str, str]:
    """A hash of each, by name, through the user's other functions that it calls."""
    found, seen, waiting = {}, {id(function)}, [("", function)]
    while waiting:
        prefix, caller = waiting.pop(0)
        for name, value in sorted(_named_values(caller), key=lambda item: item[0]):
            if _is_plain(value):
                found[prefix + name] = digest(repr(value))
            elif callable(value) and id(value) not in seen:
                seen.add(id(value))
                waiting.append((f"{prefix}{name}.", value))
    return found


def source_hash(function: Any) -> str | None:
    try:
        return digest(inspect.getsource(getattr(function, "func", function)))  # of a partial
    except (OSError, TypeError):  # typed at a prompt, or not a plain function
        return None
