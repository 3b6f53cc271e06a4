"""The plain values that a user's function is given or looks up, which its source does not show."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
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


def steady_constants(function: Any, before: Mapping[str, str]) -> dict[str, str]:
    """Those that calling it has left as they were `before`, unlike a counter."""
    return dict(sorted(before.items() & constants_of(function).items()))


def edit_to(function: Any, source: str | None, constants: Mapping[str, str]) -> str | None:
    """What differs from this record of its source's hash and its constants."""
    now = constants_of(function)
    moved = [name for name, was in constants.items() if now.get(name, was) != was]
    if source not in (None, source_hash(function)):
        return "its source"
    return f"the value of {moved[0].removeprefix('func.')}" if moved else None
