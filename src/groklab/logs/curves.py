"""Puts one run's rows in order of their steps, with one value per step in each column."""

from collections.abc import Iterator
from itertools import pairwise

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


def starts_afresh(steps: np.ndarray, first: float) -> bool:
    """Whether the steps begin with the log, or within their own interval of step 0."""
    gaps = np.diff(np.unique(steps))
    return bool(steps.min() <= max(first, np.median(gaps) if len(gaps) else 0))


def _on_other_grids(columns: Columns, starts: list[int]) -> bool:
    """Whether the stretches are runs that share no step to clash on, and not rows out of order."""
    tested = np.where(np.isfinite(columns["test_acc"]), columns["step"], np.nan)
    spelled = [f"{step:.0f}" for step in tested[np.isfinite(tested)][:1000]]
    if spelled == sorted(spelled):  # as text, where 1000 comes before 200
        return False
    stretches = (part[np.isfinite(part)] for part in np.split(tested, starts))
    return all(
        min(len(np.setdiff1d(one, other)), len(np.setdiff1d(other, one))) > 1
        and other.max() > one.min()
        and starts_afresh(other, one.min())
        for one, other in pairwise(stretches)
    )


def _is_another_run(earlier: np.ndarray, later: np.ndarray) -> bool:
    """A run that resumes from its first checkpoint repeats the steps that it had logged."""
    end = min(earlier.max(), later.max())
    overlap = set(earlier[(earlier >= later[0]) & (earlier <= end)])
    resumes = later[0] > earlier.min() and overlap == set(later[later <= end])
    return starts_afresh(later, earlier.min()) and not resumes


def without_padding(columns: Columns, notes: list[str]) -> Columns:
    """An array that was allocated in advance ends in zeros, if its run stopped early."""
    values = {key: column for key, column in columns.items() if key != "step"}
    blank = np.logical_and.reduce([np.nan_to_num(column) == 0 for column in values.values()])
    # A test accuracy of 0 is common, and so is a training accuracy of 0 beside a lost loss.
    idle = (values.get("train_acc", 1) == 0) & (values.get("train_loss", 0) == 0)
    blank &= (columns["step"] == 0) | idle
    padding = np.zeros(len(blank), bool)
    for present in map(np.isfinite, values.values()):
        end = np.flatnonzero(present & ~blank).max(initial=-1) + 1
        padding[end:] |= present[end:]
    if not padding.any():
        return columns
    notes.append("Skipped zeros that pad the end of a run, or fill a whole one.")
    return take(columns, ~padding)


def attempts(columns: Columns, notes: list[str]) -> Iterator[Columns]:
    """A log that goes back to its start holds another run. One that goes part way was resumed."""
    steps = columns["step"]
    starts = _setbacks(columns)
    if first_clash(columns) is None and not _on_other_grids(columns, starts):
        starts = []
    kept = np.arange(starts[0] if starts else len(steps))
    for start, end in zip(starts, [*starts[1:], len(steps)], strict=False):
        if end - start == 1 and end == len(steps):
            notes.append(f"Skipped the last row, whose step goes back to {steps[start]:g}.")
        elif _is_another_run(steps[kept], steps[start:end]):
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
