"""Percent or fraction: decided once for a file, from both of its accuracies."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from groklab.errors import InputError
from groklab.logs.curves import judged
from groklab.logs.numbers import as_text

ONE = 1 + 1e-4  # with rounding
IN_DOUBT = (
    "its accuracies could be percentages that never pass 1%. "
    "Settle it with --accuracy percent or --accuracy fraction"
)


def read_percent_signs(curves: pd.DataFrame, cells: dict[str, pd.Series], unit: str | None) -> None:
    """Beside fractions, a cell's 97.5% becomes 0.975."""
    text = {k: c for k, c in cells.items() if not pd.api.types.is_numeric_dtype(c)}
    signed = pd.DataFrame(False, curves.index, list(cells))
    signed = signed.assign(
        **{k: as_text(c).str.endswith("%").to_numpy(bool) for k, c in text.items()}
    )
    if not (curves[list(cells)][~signed] > 1).any(axis=None):
        curves[signed] /= 100
    curves.attrs["marked"] = any(
        "%" in str(c.name) and not signed[k].any() for k, c in cells.items()
    )


def _looks_like_chance_in_percent(run: pd.DataFrame) -> bool:
    """Chance among a hundred classes is about 1%, which as a fraction would be a perfect score."""
    if {"train_loss", "train_acc"} <= {*run} and run["train_acc"].min() > 0.3:
        if (losses := run["train_loss"][run["train_acc"] >= 0.9]).notna().any():
            return bool(losses.min() > 3)
    first = run.dropna(subset="test_acc")[:1]
    return bool(((first["step"] == 0) & (first["test_acc"] >= 0.7)).any())


def _passes_one(values: pd.Series) -> bool:
    """For longer than a stray value would: on three points in a row, or over a third of them."""
    above = values.dropna().to_numpy() > ONE
    return bool((above[2:] & above[1:-1] & above[:-2]).any() or 3 * above.sum() > len(above))


def _outside(points: pd.DataFrame, limit: int) -> str | None:
    for key in judged(points):
        if len(wrong := points[(points[key] < 0) | (points[key] > limit * ONE)]):
            return f"{key} is {wrong[key].iloc[0]:g} at {wrong['step'].iloc[0]:.0f}"
    return None


def _unit(runs: Sequence[pd.DataFrame], points: pd.DataFrame, notes: list[str]) -> str:
    train, test = points.get("train_acc", pd.Series([np.nan])), points["test_acc"]
    if not _outside(points, 1):
        if any(r.attrs.get("marked") for r in runs) or all(
            map(_looks_like_chance_in_percent, runs)
        ):
            raise InputError(IN_DOUBT)
        return "fraction"
    if not (_passes_one(train) or _passes_one(test)):
        cause = f"{_outside(points, 1)}, and nearly all other accuracies could be fractions"
        raise InputError(f"{cause}. Correct that value, or give --accuracy percent")
    fits = (run["train_acc"] for run in runs if "train_acc" in run)
    if _passes_one(train) and any((t == 1).sum() > 2 and t.max() == 1 > 2 * t.min() for t in fits):
        cause = "some of its runs seem to be in percent, and others in fractions"
        raise InputError(f"{cause}. Import them from separate files, or give --accuracy percent")
    if train.notna().any() and not _passes_one(train) and test.max() > 10:
        raise InputError(
            f"its training accuracy peaks at {train.max():g} and its test accuracy at "
            f"{test.max():g}, so their units differ. Save both as fractions, or both in percent"
        )
    if test.max() <= ONE:
        notes.append(f"The test accuracy peaks at {test.max():g}, which is read as percent too.")
    return "percent"


def as_fractions(runs: Sequence[pd.DataFrame], given: str | None, notes: list[str]) -> None:
    points, limit = pd.concat(runs), 1 if given == "fraction" else 100
    if wrong := _outside(points, limit):
        raise InputError(f"{wrong}, which is outside 0 to {limit}")
    in_percent = (given or _unit(runs, points, notes)) == "percent"
    for run in runs if in_percent else ():
        run[judged(run)] /= 100
    notes.append(f"Read the accuracies as {'percentages' if in_percent else 'fractions'}.")
