"""Finds the builds of the native kernel that this CPU can run."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec

from groklab.errors import InputError

_BY_CPU_LEVEL = ("baseline", "avx2", "avx512")


@cache
def library(kernel: str) -> ctypes.CDLL | None:
    spec = find_spec(f"groklab.engine._kernel_{kernel}")
    return ctypes.CDLL(spec.origin) if spec else None


def available_kernels() -> tuple[str, ...]:
    """From slowest to fastest. Empty if groklab was installed without a compiler."""
    baseline = library("baseline")
    return _BY_CPU_LEVEL[: baseline.groklab_cpu_level() + 1] if baseline else ()


def chosen_kernel() -> str | None:
    """The fastest kernel, or the one that GROKLAB_KERNEL names. None means plain JAX."""
    choices = ("none", *available_kernels())
    choice = os.environ.get("GROKLAB_KERNEL", "").lower() or choices[-1]
    if choice not in choices:
        raise InputError(
            f"GROKLAB_KERNEL={choice} is not available here. Choose from: {', '.join(choices)}."
        )
    return None if choice == "none" else choice


def use_threads(count: int) -> None:
    """The kernel gives the same bits on any number of threads."""
    if (kernel := chosen_kernel()) and (build := library(kernel)):
        build.groklab_set_threads(count)
