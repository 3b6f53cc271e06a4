"""Percent or fraction: decided once for a file, from both of its accuracies."""

from collections.abc import Sequence

import numpy as np

from groklab.errors import InputError
from groklab.logs.curves import Columns

ROUNDING = 1e-4
ADVICE = "Settle it with --accuracy percent or --accuracy fraction"


def _all(runs: Sequence[Columns], key: str) -> np.ndarray:
    values = np.concatenate([run.get(key, np.empty(0)) for run in runs])
    return values[np.isfinite(values)]  # type: ignore[no-any-return]


def _looks_like_chance_in_percent(run: Columns) -> bool:
    """Chance among a hundred classes is about 1%, which as a fraction would be a perfect score."""
    if "train_loss" in run and "train_acc" in run:
        losses = run["train_loss"][run["train_acc"] >= 0.9]
        if np.isfinite(losses).any() and np.nanmin(run["train_acc"]) > 0.3:
            return bool(np.nanmin(losses) > 3)
    test = np.isfinite(run["test_acc"])
    return bool(test.any() and run["step"][test][0] == 0 and run["test_acc"][test][0] >= 0.7)


def _passes_one(runs: Sequence[Columns], key: str) -> bool:
    """For longer than a stray value would: on three points in a row, or over a third of them."""
    above = _all(runs, key) > 1 + ROUNDING
    return bool((above[2:] & above[1:-1] & above[:-2]).any() or 3 * above.sum() > len(above))


def _fits_as_a_fraction(run: Columns) -> bool:
    train = _all([run], "train_acc")
    return bool((train == 1).sum() > 2 and train.max() == 1 and train.min() < 0.5)


def _outside(runs: Sequence[Columns], limit: int) -> str | None:
    for run in runs:
        for key in sorted(run.keys() & {"train_acc", "test_acc"}):
            wrong = (run[key] < 0) | (run[key] > limit * (1 + ROUNDING))
            if wrong.any():
                return f"{key} is {run[key][wrong][0]:g} at {run['step'][wrong][0]:.0f}"
    return None


def accuracy_unit(
    runs: Sequence[Columns], marked: bool, given: str | None, notes: list[str]
) -> str:
    """`marked` says that a header shows a percent sign."""
    train, test = _all(runs, "train_acc"), _all(runs, "test_acc")
    both = np.concatenate([train, test])
    limit = 1 if given == "fraction" else 100
    if wrong := _outside(runs, limit):
        raise InputError(f"{wrong}, which is outside 0 to {limit}")
    if given:
        return given
    if both.max() <= 1 + ROUNDING:
        if marked or all(map(_looks_like_chance_in_percent, runs)):
            raise InputError(f"its accuracies could be percentages that never pass 1%. {ADVICE}")
        return "fraction"
    if not (_passes_one(runs, "train_acc") or _passes_one(runs, "test_acc")):
        raise InputError(
            f"{_outside(runs, 1)}, and nearly all other accuracies could be fractions. "
            "Correct that value, or give --accuracy percent"
        )
    if any(map(_fits_as_a_fraction, runs)) and _passes_one(runs, "train_acc"):
        raise InputError(
            "some of its runs seem to be in percent, and others in fractions. "
            "Import them from separate files, or give --accuracy percent"
        )
    if len(train) and not _passes_one(runs, "train_acc") and test.max() > 10:
        raise InputError(
            f"its training accuracy peaks at {train.max():g} and its test accuracy at "
            f"{test.max():g}, so their units differ. Save both as fractions, or both in percent"
        )
    if test.max() <= 1 + ROUNDING:
        notes.append(f"The test accuracy peaks at {test.max():g}, which is read as percent too.")
    return "percent"
