"""Reading and writing files, so that a crash never leaves half of one."""

import hashlib
import json
import os
import tomllib
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import rfc8785

from groklab.errors import GroklabError, InputError

MAX_TOML_BYTES = 10_000_000


class NewerFormatError(GroklabError):
    """A stored file comes from a later release."""


def user_path(path: str | Path) -> Path:
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise InputError(f"{path} starts with a home folder that does not exist.") from None


def digest(content: Any) -> str:
    """SHA-256 of JSON data in RFC 8785 form, where key order and 1 against 1.0 do not matter."""
    return hashlib.sha256(rfc8785.dumps(content)).hexdigest()


def write_atomically(path: Path, content: bytes | str) -> None:
    """Write, fsync and rename: readers see the old file or the new one, whatever happens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def check_folder(folder: Path) -> None:
    """Refuse a folder that could not be created or written to."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, where a folder is needed.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not writable.")


def check_output_path(path: Path, suffixes: Collection[str]) -> str:
    """The lower-case suffix of a file that can be written."""
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path} must be a file name ending in one of: {', '.join(suffixes)}.")
    check_folder(path.parent)
    return path.suffix.lower()


def pretty_json(content: Any) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def require_format(path: Path, found: int, known: int) -> None:
    if found > known:
        raise NewerFormatError(
            f"{path} has format {found}, and this groklab reads up to format {known}. "
            "Upgrade groklab to open it."
        )


def read_text(path: Path, max_bytes: int) -> str:
    try:
        if path.stat().st_size > max_bytes:
            raise InputError(f"{path} is over the limit of {max_bytes:,} bytes for such a file.")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_TOML_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
