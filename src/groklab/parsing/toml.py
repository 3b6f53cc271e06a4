"""TOML files, within limits that keep the parser and the code after it from running away."""

import re
import tomllib
from pathlib import Path
from typing import Any

from groklab.errors import InputError
from groklab.files import read_text

MAX_BYTES = 10_000_000
MAX_DEPTH = 32
MAX_INTEGER = 2**63

# The parser's time and memory grow with the square of a key's parts.
_ENDLESS_KEY = re.compile(r"""(?:\.[\w"' \t-]++){300}""")


def _check(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, int) and abs(value) > MAX_INTEGER:
        raise ValueError
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check(item, depth + 1)


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_BYTES)
    too_deep = f"{path} has keys or lists nested deeper than the limit of {MAX_DEPTH}."
    if _ENDLESS_KEY.search(text):
        raise InputError(too_deep)
    try:
        _check(content := tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError:
        raise InputError(f"{path} has an integer beyond TOML's 64 bits.") from None
    return content
