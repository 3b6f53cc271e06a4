"""Configs as flat settings, such as {"optimizer.lr": 0.001}."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from groklab.config.schema import Config, Section
from groklab.config.table_file import read_table
from groklab.errors import InputError, unknown

Settings = dict[str, Any]


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_fields(Config))
SEED_KEYS = ("seed", "split_seed")
# These decide how long and how closely a run is watched, and not what it does.
WATCHING_KEYS = ("train.steps", "train.log_every", "train.stop")
THRESHOLD_KEYS = ("train.mem_threshold", "train.gen_threshold")


def known_key(key: str) -> str:
    name = key.strip().lower()
    if name not in KEYS:
        raise unknown("key", key, KEYS)
    return name


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def to_config(settings: Mapping[str, Any]) -> Config:
    """Validate flat settings. An error names the key, its value and what is allowed."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = known_key(key).rpartition(".")
        if name == "table" and isinstance(value, str | Path):
            value = read_table(Path(value).expanduser())
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        if key not in KEYS:
            raise InputError(f"{problem['ctx']['error']}.") from None
        raise InputError(
            f"{key}={problem['input']!r} is not allowed. It must be {KEYS[key].description}."
        ) from None
