"""What trained a run."""

import platform
from functools import cache
from importlib.metadata import version
from typing import Any

NUMERICS_VERSION = 1
"""Raised only by a fix that changes what is trained. Reusing a run from before it warns."""

CPU = f"cpu ({platform.machine()})"
JAX_LIBRARIES = ("jax", "jaxlib", "optax", "numpy")


@cache
def provenance(
    engine: str, kernel: str | None, device: str, libraries: tuple[str, ...]
) -> dict[str, Any]:
    return {
        "groklab": version("groklab"),
        "numerics": NUMERICS_VERSION,
        "engine": engine,
        "kernel": kernel,
        "device": device,
        "python": platform.python_version(),
        "libraries": {name: version(name) for name in libraries},
    }


def jax_provenance(kernel: str | None, device: str = CPU) -> dict[str, Any]:
    return provenance("native" if kernel else "jax", kernel, device, JAX_LIBRARIES)
