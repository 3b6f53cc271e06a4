"""Reads the TOML files that users write: configs and protocols."""

from pathlib import Path
from typing import Any

from groklab.config.keys import FILE_KEYS
from groklab.errors import InputError
from groklab.files import read_toml, user_path

# Tables whose keys are a user's own names, in which case matters.
_VERBATIM = (".statistic.columns", ".statistic.options")
_PATHS = tuple(f".{key}" for key in FILE_KEYS)


def read_settings_file(path: Path) -> dict[str, Any]:
    """Keys come back in lower case, and each file's path as relative to this file."""

    def merged(first: Any, second: Any, key: str) -> dict[str, Any]:
        if not (isinstance(first, dict) and isinstance(second, dict)):
            raise InputError(f"{path}: {key.lstrip('.')} is given twice.")
        shared = {
            name: merged(first[name], second[name], f"{key}.{name}")
            for name in first.keys() & second
        }
        return first | second | shared

    def tidied(content: Any, key: str) -> Any:
        if isinstance(content, list):
            return [tidied(item, key) for item in content]
        if isinstance(content, str) and key.endswith(_PATHS):
            return path.parent / user_path(content)
        if not isinstance(content, dict) or key.endswith(_VERBATIM):
            return content
        table: dict[str, Any] = {}
        for name, value in content.items():
            table = merged(table, {name.lower(): tidied(value, f"{key}.{name.lower()}")}, key)
        return table

    return tidied(read_toml(path), "")  # type: ignore[no-any-return]
