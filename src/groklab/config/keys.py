"""Configs as flat settings, such as {"optimizer.lr": 0.001}."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from groklab.config.entries import NAME_KEYS
from groklab.config.schema import SECTIONS, Config, Settings, flatten
from groklab.errors import InputError, unknown

__all__ = ["Settings", "flatten"]

SEED_KEYS = ("seed", "split_seed")
KEYS = {
    f"{section}.{name}": field
    for section, fields in SECTIONS.items()
    for name, field in fields.model_fields.items()
    if not field.exclude
} | {key: Config.model_fields[key] for key in SEED_KEYS}
EXTRA = "extra."  # starts the keys that only an imported run can have: its owner's own
FILE_KEYS = ("task.table", "task.data")
PLUGIN_KEYS = tuple(f"{section}.plugin" for section in NAME_KEYS)
# These decide how long and how closely a run is watched, and not what it does.
MEASURE_KEYS = tuple(key for key in KEYS if key.startswith("measure."))
WATCHING_KEYS = ("train.steps", "train.log_every", "train.stop", *MEASURE_KEYS)
THRESHOLD_KEYS = ("train.mem_threshold", "train.gen_threshold")
MILESTONE_KEYS = (*THRESHOLD_KEYS, "train.mem_loss", "train.gen_loss")
# A stored config leaves these out while they are off.
OPTIONS = {
    f"{section}.{name}": fields.model_fields[name].default
    for section, fields in SECTIONS.items()
    for name in fields.optional
    if name != "plugin"
}

_OWN_KEY = re.compile(rf"({'|'.join(NAME_KEYS)})\.\w+")


class KeyNames(tuple[str, ...]):
    """Known names, among which any key under `extra.` counts."""

    def __contains__(self, name: object) -> bool:
        return str(name).startswith(EXTRA) or super().__contains__(name)


class PossibleNames(KeyNames):
    """A plug-in's keys count too, which need not be registered for a protocol to be read."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or bool(_OWN_KEY.fullmatch(str(name)))


def possible_key(key: str) -> str:
    """A task, model or optimiser may have keys of its own, which only `to_config` can check."""
    name = key.strip().lower()
    if name not in KEYS and not _OWN_KEY.fullmatch(name):
        raise unknown("key", key, KEYS)
    return name


@cache
def _validator(key: str) -> TypeAdapter[Any]:
    field = KEYS[key]
    annotated: Any = Annotated[field.annotation, field]
    return TypeAdapter(annotated, config=ConfigDict(allow_inf_nan=False))


def checked_value(key: str, value: Any) -> Any:
    """The value as a config holds it. An error names the key, the value and what is allowed."""
    try:
        return _validator(key).validate_python(value)
    except ValidationError:
        raise not_allowed(key, value, KEYS[key].description) from None


def not_allowed(key: str, value: Any, allowed: str | None) -> InputError:
    return InputError(f"{key}={value!r} is not allowed. It must be {allowed}.")


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (sections.setdefault(section, {}) if section else sections)[name] = value
    return sections


class NestedSettings(dict[str, Any]):
    """A nested config that also answers to flat keys, such as "optimizer.lr"."""

    def __missing__(self, key: str) -> Any:
        if key not in (flat := OPTIONS | flatten(self)):
            raise KeyError(str(unknown("key", key, flat)))
        return flat[key]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in flatten(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Saved in a user's own checkpoint, it loads without groklab."""
        return dict, (dict(self),)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or key in OPTIONS else default
