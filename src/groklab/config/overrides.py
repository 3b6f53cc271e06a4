"""Turns what a user typed (a preset or file, and key=value overrides) into values per key."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from groklab.config.content import Content
from groklab.config.fields import MAX_SAVED_WEIGHTS
from groklab.config.keys import flatten, possible_key
from groklab.config.presets import DEFAULT_PRESET, PRESETS
from groklab.config.settings_file import read_settings_file
from groklab.errors import InputError, unknown

Axes = dict[str, Sequence[Any]]
"""The values that each key takes. A single run has one value per key."""

Override = str | Mapping[str, Any]
"""Either "seed=0..2" or {"seed": range(3)}."""

_RANGE = re.compile(r"(-?\d{1,18})\s*\.\.\s*(-?\d{1,18})")
_QUOTED_OR_CHARACTER = re.compile(r"""("[^"]*"|'[^']*'|.)""", re.DOTALL)
MAX_LISTED_VALUES = 1_000_000


def split_values(text: str) -> list[str]:
    """Split at commas that are outside brackets and quotes."""
    values, depth = [""], 0
    for piece in _QUOTED_OR_CHARACTER.findall(text):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def parse_value(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1]
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text


def _parse_part(key: str, text: str) -> Sequence[Any]:
    if not text:
        raise InputError(f"{key} has an empty value. Write {key}=VALUE, or {key}=A,B for several.")
    if text[0] + text[-1] == "[]":
        raise InputError(
            f"{key}={text} has brackets, which only TOML uses. Write {key}={text[1:-1]}."
        )
    match = _RANGE.fullmatch(text)
    if not match:
        return [parse_value(text)]
    first, last = map(int, match.groups())
    if first > last:
        raise InputError(f"{key}={text} is an empty range. Put the smaller number first.")
    return range(first, last + 1)


def _parse_values(key: str, text: str) -> Sequence[Any]:
    parts = [_parse_part(key, part) for part in split_values(text)]
    if len(parts) == 1:
        return parts[0]  # a range stays lazy, so that a huge one is refused without building it
    if sum(map(len, parts)) > MAX_LISTED_VALUES:
        raise InputError(f"{key}={text} is over the limit of {MAX_LISTED_VALUES:,} values.")
    return [value for part in parts for value in part]


def _as_values(key: str, value: Any) -> Sequence[Any]:
    if isinstance(value, Content):
        return [value]
    if hasattr(value, "tolist"):  # NumPy and pandas
        value = value.tolist()
    if isinstance(value, str):
        return _parse_values(key, value)
    if isinstance(value, Iterable):
        values = value if isinstance(value, range) else list(value)
        if not values:
            raise InputError(f"{key} has an empty list of values.")
        return values
    return [value]


def parse_pairs(overrides: Iterable[Override]) -> Axes:
    """The values per key. The keys are not checked, since filters allow more than configs do."""
    axes: Axes = {}
    for override in overrides:
        if isinstance(override, str):
            key, equals, text = override.partition("=")
            if override.lower() in PRESETS:
                raise InputError(f"The preset {override} must come first, before any key=value.")
            if not equals:
                raise InputError(f"{override!r} is not key=value, such as optimizer.lr=0.001.")
            override = {key: text}
        elif not isinstance(override, Mapping):
            raise InputError(f'{override!r} is neither "key=value" nor a dict of keys.')
        for key, value in flatten(override).items():
            name = key.strip().lower()
            if name in axes:
                raise InputError(f"{name} is given twice. For several values, write {name}=A,B.")
            axes[name] = _as_values(name, value)
    return axes


def parse_overrides(overrides: Iterable[Override]) -> Axes:
    return checked_keys(parse_pairs(overrides))


def checked_keys(pairs: Axes) -> Axes:
    axes = {possible_key(key): values for key, values in pairs.items()}
    if labels := axes.get("measure.save_weights"):  # one run saves at all of them
        axes["measure.save_weights"] = [",".join(map(str, labels[: MAX_SAVED_WEIGHTS + 1]))]
    return axes


def preset_axes(name: object) -> Axes:
    preset = PRESETS.get(str(name).lower())
    if preset is None:
        raise unknown("preset", name, PRESETS)
    return {key: [value] for key, value in preset.settings.items()}


def load_source(source: str | Path) -> Axes:
    """A preset, or a TOML file of keys that may start from one with `preset = "name"`."""
    path = Path(source)
    if str(source).lower() in PRESETS or not (path.suffix or path.is_file()):
        return preset_axes(source)
    content = read_settings_file(path)
    if not content:
        raise InputError(f"{path} sets no keys.")
    try:
        return preset_axes(content.pop("preset", DEFAULT_PRESET)) | parse_overrides([content])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
