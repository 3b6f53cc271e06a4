"""A trace is a column of numbers per key, with a value for each logged step."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Trace = Mapping[str, Sequence[float]]
"""Non-finite values are NaN in memory and null in JSON. An imported trace may lack columns."""

Curve = tuple[NDArray[np.float64], NDArray[np.float64]]  # steps and values

TRACE_KEYS = (
    "step",
    "train_loss",
    "train_acc",
    "test_loss",
    "test_acc",
    "weight_norm",
    "grad_norm",
)


def rounded(value: float) -> float:
    """Seven digits are all that float32 holds, and they keep stored traces small."""
    return float(f"{value:.7g}") if math.isfinite(value) else math.nan


def finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def logged(trace: Trace, key: str) -> Curve:
    """The steps at which a column has a value, and those values."""
    values = np.array(trace.get(key, ()), float)
    present = np.flatnonzero(np.isfinite(values))
    return np.array(trace["step"], float)[present], values[present]


def trace_to_json(trace: Trace) -> dict[str, list[float | None]]:
    return {key: [finite_or_none(value) for value in column] for key, column in trace.items()}


def trace_from_json(columns: Mapping[str, Sequence[Any]]) -> Trace:
    return {
        key: [math.nan if v is None else v for v in column] if None in column else column
        for key, column in columns.items()
    }
