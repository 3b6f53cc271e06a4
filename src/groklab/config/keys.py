"""Configs as flat settings, such as {"optimizer.lr": 0.001}."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from groklab.config.plugins import NAME_KEYS, REGISTERED, code_of, table_of
from groklab.config.schema import Config, Section
from groklab.config.table_file import find_table
from groklab.errors import InputError, unknown

Settings = dict[str, Any]


def _fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = dict(_fields(Config))
EXTRA = "extra."  # starts the keys that only an imported run can have: its owner's own
SEED_KEYS = ("seed", "split_seed")
# These decide how long and how closely a run is watched, and not what it does.
MEASURE_KEYS = tuple(key for key in KEYS if key.startswith("measure."))
WATCHING_KEYS = ("train.steps", "train.log_every", "train.stop", *MEASURE_KEYS)
THRESHOLD_KEYS = ("train.mem_threshold", "train.gen_threshold")
# A stored config leaves these out while they are off.
OPTIONS = {k: f.default for k, f in KEYS.items() if k.startswith(("intervention.", "measure."))}


class KeyNames(tuple[str, ...]):
    """Known names, among which any key under `extra.` counts."""

    def __contains__(self, name: object) -> bool:
        return str(name).startswith(EXTRA) or super().__contains__(name)


def known_key(key: str) -> str:
    name = key.strip().lower()
    if name not in KEYS:
        raise unknown("key", key, KEYS)
    return name


def flatten(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    flat = {}
    for name, value in nested.items():
        if hasattr(value, "items"):  # much faster than asking for a Mapping
            flat.update(flatten(value, f"{prefix}{name}."))
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def _with_plugins(config: Config, stated: Mapping[str, Any]) -> Config:
    """`stated` holds the plug-ins' hashes, if the settings come from a stored run."""
    sections = {}
    for section, name_key in NAME_KEYS.items():
        own = getattr(config, section)
        name, key = own.resolved().get(name_key), f"{section}.plugin"
        plugin = None
        if name in REGISTERED[section]:
            plugin = table_of(name, own.p) if section == "task" else code_of(section, name)
            sections[section] = own.model_copy(update={"plugin": plugin})
        if stated.get(key, str(plugin)) != str(plugin):
            raise InputError(f"{key} is not the hash of the {name} that is registered now.")
    return config.model_copy(update=sections)


def to_config(settings: Mapping[str, Any]) -> Config:
    """Validate flat settings. An error names the key, its value and what is allowed."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = known_key(key).rpartition(".")
        if name == "table" and isinstance(value, str | Path):
            value = find_table(value)
        if name != "plugin":
            (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        config = Config.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"][:2]))
        if key not in KEYS:
            raise InputError(f"{problem['ctx']['error']}.") from None
        raise InputError(
            f"{key}={problem['input']!r} is not allowed. It must be {KEYS[key].description}."
        ) from None
    uses_plugins = any(REGISTERED.values()) or any(key.endswith(".plugin") for key in settings)
    return _with_plugins(config, settings) if uses_plugins else config
