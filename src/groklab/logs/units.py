"""Percent or fraction: decided once for a file, from both of its accuracies."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from groklab.errors import InputError
from groklab.logs.curves import judged
from groklab.logs.numbers import as_text

ONE = 1 + 1e-4  # with rounding


def read_percent_signs(curves: pd.DataFrame, frame: pd.DataFrame, names: dict[str, str]) -> None:
    """Beside fractions, a cell's 97.5% becomes 0.975. A sign in a header is only remembered."""
    cells = {key: frame[name] for key, name in names.items() if key.endswith("_acc")}
    signed = {key: as_text(c).str.endswith("%").to_numpy(bool) for key, c in cells.items()}
    if signed and not any((curves[key][~signs] > 1).any() for key, signs in signed.items()):
        curves[list(signed)] /= np.where([*signed.values()], 100, 1).T
        curves.attrs["signed"] = any(signs.any() for signs in signed.values())
    curves.attrs["marked"] = any("%" in names[key] and not signed[key].any() for key in signed)


def _looks_like_chance_in_percent(run: pd.DataFrame) -> bool:
    """Chance among a hundred classes is about 1%, which as a fraction would be a perfect score."""
    fits = run.reindex(columns=["train_loss", "train_acc"]).dropna()
    if (fits["train_acc"] >= 0.9).any() and run["train_acc"].min() > 0.3:
        return bool(fits["train_loss"][fits["train_acc"] >= 0.9].min() > 3)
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
        is_marked = any(run.attrs.get("marked") for run in runs)
        if is_marked or all(map(_looks_like_chance_in_percent, runs)):
            advice = "Settle it with --accuracy percent or --accuracy fraction"
            raise InputError(f"its accuracies could be percentages that never pass 1%. {advice}")
        return "fraction"
    if not (_passes_one(train) or _passes_one(test)):
        cause = f"{_outside(points, 1)}, and nearly all other accuracies could be fractions"
        raise InputError(f"{cause}. Correct that value, or give --accuracy percent")
    fits = (run["train_acc"] for run in runs if "train_acc" in run)
    if _passes_one(train) and any((t == 1).sum() > 2 and t.max() == 1 > 2 * t.min() for t in fits):
        cause = "some of its runs seem to be in percent, and others in fractions"
        raise InputError(f"{cause}. Import them from separate files, or give --accuracy percent")
    if train.notna().any() and not _passes_one(train) and test.max() > 10:
        cause = f"train_acc peaks at {train.max():g} and test_acc at {test.max():g}"
        raise InputError(f"{cause}, so their units differ. Save both in percent, or as fractions")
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
    is_signed = any(run.attrs.get("signed") for run in runs)
    unsigned = "percentages" if in_percent else "fractions"
    notes.append(f"Read the accuracies {'by their % signs' if is_signed else f'as {unsigned}'}.")
