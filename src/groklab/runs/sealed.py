"""JSON Lines files whose first line states their format and a checksum of the other lines."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from groklab.errors import GroklabError
from groklab.files import require_format, write_atomically


def checksum(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\n".join(parts)).hexdigest()


def json_line(document: Any) -> bytes:
    return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()


def write_sealed(path: Path, version: int, lines: Sequence[bytes]) -> None:
    seal = json.dumps({"format": version, "sha256": checksum(lines)}).encode()
    write_atomically(path, b"\n".join([seal, *lines, b""]))


def read_sealed(path: Path, known_version: int) -> list[bytes]:
    """The lines, checked but not parsed: a listing has no use for the long one with the trace."""
    try:
        with path.open("rb", buffering=2**16) as file:
            first, *lines = (line.rstrip(b"\r\n") for line in file)
        seal = from_json(first)
        require_format(path, seal["format"], known_version)
        if seal["sha256"] == checksum(lines):
            return lines
    except (ValueError, KeyError, TypeError):
        pass
    raise GroklabError(f"{path} is damaged or was edited: it does not match its checksum.")
