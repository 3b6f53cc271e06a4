"""JSON files that carry their format version and the hash of their own content."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from groklab.errors import GroklabError
from groklab.files import digest, pretty_json, require_format, write_atomically

FORMAT = 1

Document = dict[str, Any]


def hashed(content: Document) -> Document:
    content = {"format": FORMAT, **content}
    return {"hash": digest(content), **content}


def write_document(path: Path, document: Document) -> None:
    write_atomically(path, pretty_json(document))


def read_document(path: Path) -> Document:
    try:
        document: Document = json.loads(path.read_bytes())
        require_format(path, document["format"], FORMAT)
        if document["hash"] == digest({k: v for k, v in document.items() if k != "hash"}):
            return document
    except (ValueError, KeyError, TypeError):
        pass
    raise GroklabError(f"{path} was changed: its content does not match its hash.")


def differences(old: Any, new: Any, tolerance: float = 0) -> list[str]:
    """The paths at which two JSON values differ."""

    def walk(old: Any, new: Any, path: str) -> Iterator[str]:
        if isinstance(old, dict) and isinstance(new, dict):
            for key in old | new:
                yield from walk(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
        elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            for number, (before, after) in enumerate(zip(old, new, strict=True), 1):
                yield from walk(before, after, f"{path}[{number}]")
        elif isinstance(old, float) and isinstance(new, float):
            if not math.isclose(old, new, rel_tol=tolerance, abs_tol=tolerance):
                yield path
        elif old != new:
            yield path

    return [] if old == new else list(walk(old, new, ""))
