"""What trained a run."""

import platform
from functools import cache
from importlib.metadata import version
from typing import Any

NUMERICS_VERSION = 1
"""Raised only by a fix that changes what is trained. Reusing a run from before it warns."""

CPU = f"cpu ({platform.machine()})"


@cache
def provenance(kernel: str | None, device: str = CPU) -> dict[str, Any]:
    return {
        "groklab": version("groklab"),
        "numerics": NUMERICS_VERSION,
        "engine": "native" if kernel else "jax",
        "kernel": kernel,
        "device": device,
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in ("jax", "jaxlib", "optax", "numpy")},
    }
