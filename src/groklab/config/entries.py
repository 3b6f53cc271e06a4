"""What a value of task.name, model.kind or optimizer.name stands for."""

import inspect
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from groklab.errors import InputError

NAME_KEYS = {"task": "name", "model": "kind", "optimizer": "name"}
# groklab acts on these keys itself, so no keyword can take their place.
RESERVED = {
    "task": ("name", "plugin", "rule", "table", "data", "targets", "train_fraction", "train_rows"),
    "model": ("kind", "plugin", "init_scale"),
    "optimizer": ("name", "plugin", "warmup", "schedule", "schedule_steps", "clip", "l1"),
}

Function = Callable[..., Any]
Scalar = bool | int | float | str | None

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, eq=False)
class Entry:
    keys: Collection[str]  # those of its section that it reads. The rest stay out of a run's id
    options: Mapping[str, Scalar] = field(default_factory=dict)  # its own keys, with defaults
    defaults: Mapping[str, Any] = field(default_factory=dict)  # where it departs from the section's
    plugin: Function | None = None  # the user's function, unless it is built in


E = TypeVar("E", bound=Entry)


class Registry(Mapping[str, E], Generic[E]):
    def __init__(self, section: str, built_in: Mapping[str, E]) -> None:
        self.section, self._entries = section, dict(built_in)

    def __getitem__(self, name: str) -> E:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def register(self, name: str, function: Function, entry_of: Callable[[Function], E]) -> None:
        """A user's entry replaces their earlier one of that name, as a re-run cell expects."""
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
            raise InputError(
                f"The name {name!r} must be a letter and then letters, digits, _ or -."
            )
        if name.lower() in self and not self[name.lower()].plugin:
            raise InputError(f"{name} is a built-in {self.section}. Choose another name.")
        if not callable(function):
            found = type(function).__name__
            raise InputError(f"The {self.section} {name} must be a function, not {found}.")
        try:
            entry = entry_of(function)
        except InputError as error:
            raise InputError(f"The {self.section} {name} {error}.") from None
        keywords = [p.name.lower() for p in parameters_of(function) if p.default is not p.empty]
        for keyword in keywords:
            key = f"{self.section}.{keyword}"
            if keyword in entry.options and keywords.count(keyword) > 1:
                raise InputError(f"Two keywords of {name} would both be {key}. Rename one.")
            if keyword in RESERVED.get(self.section, ()):
                log.warning(
                    "%s is groklab's own key, so %s's keyword keeps its default.", key, name
                )
        self._entries[name.lower()] = entry

    def forget_plugins(self) -> None:
        self._entries = {name: entry for name, entry in self.items() if not entry.plugin}


def parameters_of(function: Function) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        raise InputError(f"must be a function with a signature: {error}") from None


def require_call(
    function: Function, arguments: Sequence[str], keywords: Sequence[str] = ()
) -> None:
    try:
        inspect.Signature(parameters_of(function)).bind(*arguments, **dict.fromkeys(keywords))
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{keyword}=..." for keyword in keywords)])
        raise InputError(f"must accept the call f({call}): {error}") from None


def options_of(section: str, parameters: Sequence[inspect.Parameter]) -> dict[str, Scalar]:
    """The keywords whose default is a number, text, a boolean or None, under their keys' names."""
    return {
        parameter.name.lower(): parameter.default
        for parameter in parameters
        if type(parameter.default) in (bool, int, float, str, type(None))
        and parameter.kind is not parameter.POSITIONAL_ONLY
        and parameter.name.lower() not in RESERVED[section]
        and parameter.default not in (float("inf"), float("-inf"))  # JSON cannot hold them
    }


def keywords_for(function: Function, options: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """The options under the names that the function spells them with."""
    names = (parameter.name for parameter in parameters_of(function))
    return {name: options[name.lower()] for name in names if name.lower() in options}
