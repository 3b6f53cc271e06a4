"""JAX's compiled programs on disk. A fault here costs compilations and nothing else."""

import contextlib
import os
import sys
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

FOLDER_VARIABLE = "JAX_COMPILATION_CACHE_DIR"
MAX_BYTES = 2**28  # past this, JAX drops the least recently used


def cache_environment() -> dict[str, str]:
    return {
        FOLDER_VARIABLE: str(user_cache_path("groklab") / "programs"),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(MAX_BYTES),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


def _drop_broken_entries(folder: Path, unreadable_program: str | None) -> None:
    """A writer that is killed leaves an entry cut short, or one without its time of use.

    JAX never replaces the first kind, and stores nothing more once it meets the second.
    """
    for entry in folder.glob("*-cache"):
        key = entry.name.removesuffix("-cache")
        if key.rpartition("-")[0] == unreadable_program or not (folder / f"{key}-atime").exists():
            entry.unlink(missing_ok=True)


@cache
def _say_once(folder: Path) -> None:
    print(
        f"The cache of compiled programs in {folder} failed, so this start is slower. If that "
        f"happens again, check that it can be written, or set {FOLDER_VARIABLE}.",
        file=sys.stderr,
    )


def watch_cache() -> None:
    """Turns JAX's warning for each program into a repair and one message."""
    show = warnings.showwarning

    def repair_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        text, folder = str(message), Path(os.environ[FOLDER_VARIABLE])
        if "persistent compilation cache entry" not in text:
            return show(message, *details, **more)
        with contextlib.suppress(OSError):
            _drop_broken_entries(folder, text.split("'")[1] if "Error reading" in text else None)
        return _say_once(folder)

    warnings.showwarning = repair_or_show
