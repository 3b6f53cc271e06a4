"""Puts one run's rows in order of their steps, with one value per step in each column."""

from collections.abc import Iterator

import numpy as np

from groklab.errors import InputError
from groklab.logs.numbers import Floats

Columns = dict[str, Floats]  # with "step"

_ACCURACIES = ("train_acc", "test_acc")


def take(columns: Columns, rows: np.ndarray | slice) -> Columns:
    return {key: values[rows] for key, values in columns.items()}


def first_clash(columns: Columns) -> float | None:
    """A step at which an accuracy has two different values."""
    for key in columns.keys() & _ACCURACIES:
        present = np.isfinite(columns[key])
        order = np.argsort(columns["step"][present], kind="stable")
        steps, values = columns["step"][present][order], columns[key][present][order]
        if (clashes := (np.diff(steps) == 0) & (np.diff(values) != 0)).any():
            return float(steps[1:][clashes][0])
    return None


def _setbacks(columns: Columns) -> list[int]:
    """The rows at which the test accuracy's step goes back, each with the rows that lead to it."""
    rows = np.flatnonzero(np.isfinite(columns["test_acc"]))
    steps, starts = columns["step"], []
    for place in np.flatnonzero(np.diff(steps[rows]) < 0):
        between = steps[rows[place] : rows[place + 1] + 1]
        starts.append(int(rows[place] + np.flatnonzero(np.diff(between) < 0)[0] + 1))
    return starts


def attempts(columns: Columns, notes: list[str]) -> Iterator[Columns]:
    """A log that goes back to its start holds another run. One that goes part way was resumed."""
    steps = columns["step"]
    starts = _setbacks(columns) if first_clash(columns) is not None else []
    kept = np.arange(starts[0] if starts else len(steps))
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=False):
        if end - start == 1 and end == len(steps):
            notes.append(f"Skipped the last row, whose step goes back to {steps[start]:g}.")
        elif steps[start] <= steps[kept].min():
            notes.append(f"The steps start again after {steps[kept].max():g}: read as another run.")
            yield take(columns, kept)
            kept = np.arange(start, end)
        else:
            notes.append(f"The run resumes at {steps[start]:g}. Kept the later rows from there on.")
            kept = np.concatenate([kept[steps[kept] < steps[start]], np.arange(start, end)])
    yield take(columns, kept)


def merged(columns: Columns, advice: str) -> Columns:
    """Rows of one step become one row, as Lightning's separate training and validation rows."""
    if (step := first_clash(columns)) is not None:
        raise InputError(f"it has different accuracies at the same step, {step:g}. {advice}")
    steps, places = np.unique(columns["step"], return_inverse=True)
    trace = {"step": steps}
    for key in (key for key in columns if key != "step"):
        present = np.isfinite(columns[key])
        trace[key] = np.full(len(steps), np.nan)
        trace[key][places[present]] = columns[key][present]
    return trace
