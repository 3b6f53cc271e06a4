"""Puts one run's rows in order of their steps. Curves are a frame of floats, with "step"."""

from collections.abc import Collection, Iterator
from itertools import pairwise

import numpy as np
import pandas as pd


def judged(keys: Collection[str] | pd.DataFrame) -> list[str]:
    """What milestones are read from: the accuracies, or else the losses. The test's is last."""
    kind = "acc" if "test_acc" in keys else "loss"
    return [key for key in (f"train_{kind}", f"test_{kind}") if key in keys]


def tested(curves: pd.DataFrame) -> np.ndarray:
    return np.isfinite(curves[judged(curves)[-1]].to_numpy())


def first_clash(curves: pd.DataFrame) -> float | None:
    """A step at which a curve has two different values."""
    by_step = curves[curves["step"].duplicated(keep=False)].groupby("step")[judged(curves)]
    return min(by_step.max().index[(by_step.max() > by_step.min()).any(axis=1)], default=None)


def _setbacks(curves: pd.DataFrame) -> list[int]:
    """The rows at which the test curve's step goes back, each with the rows that lead to it."""
    rows, steps = np.flatnonzero(tested(curves)), curves["step"].to_numpy()
    falls = np.flatnonzero(np.diff(steps) < 0)
    return list(falls[np.searchsorted(falls, rows[:-1][np.diff(steps[rows]) < 0])] + 1)


def starts_afresh(steps: np.ndarray, first: float) -> bool:
    """Whether the steps begin with the log, or within their own interval of step 0."""
    gaps = np.diff(np.unique(steps))
    return bool(steps.min() <= max(first, np.median(gaps) if len(gaps) else 0))


def _on_other_grids(curves: pd.DataFrame, starts: list[int]) -> bool:
    """Whether the stretches are runs that share no step to clash on, and not rows out of order."""
    steps = np.where(tested(curves), curves["step"], np.nan)
    as_text = [f"{step:.0f}" for step in steps[tested(curves)][:1000]]  # 1000 comes before 200
    stretches = (part[np.isfinite(part)] for part in np.split(steps, starts))
    return as_text != sorted(as_text) and all(
        min(len(np.setdiff1d(one, other)), len(np.setdiff1d(other, one))) > 1
        and other.max() > one.min()
        and starts_afresh(other, one.min())
        for one, other in pairwise(stretches)
    )


def _is_another_run(earlier: pd.DataFrame, later: pd.DataFrame) -> bool:
    """A resumed run takes up its curves where they were. A new one begins as the first began."""
    old, new = (part.groupby("step")[judged(part)].last() for part in (earlier, later))
    scale, (start, end) = pd.concat([old, new]).max().max(), old.index[[0, -1]]
    gaps = (new - old.reindex(new.index, method="ffill")).loc[:end].abs() / scale
    if starts_afresh(new.index.to_numpy(), start):
        # From its first checkpoint, a run retraces the steps that it had logged, and goes further.
        retraces = gaps.index.equals(old.loc[new.index[0] :].index) and gaps.max().max() < 0.1
        return not (retraces and new.index[0] > start and new.index[-1] > end)
    restart = (new.bfill().iloc[0] - old.bfill().iloc[0]).abs() / scale
    return bool(gaps.bfill().head(1).max().max() > 0.25 and restart.max() < 0.2)


def without_padding(curves: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """An array that was allocated in advance ends in zeros, if its run stopped early."""
    values = curves.drop(columns="step").to_numpy()
    # A test accuracy of 0 is common, and so is a training accuracy of 0 beside a lost loss.
    idle = curves.get("train_acc", 1 if "test_acc" in curves else curves["test_loss"]) == 0
    idle = (curves["step"] == 0) | (idle & (curves.get("train_loss", 0) == 0))
    blank = (np.nan_to_num(values) == 0).all(axis=1) & idle.to_numpy()
    goes_on = np.logical_or.accumulate((np.isfinite(values) & ~blank[:, None])[::-1])[::-1]
    if (padding := (np.isfinite(values) & ~goes_on).any(axis=1)).any():
        notes.append("Skipped zeros that pad the end of a run, or fill a whole one.")
    return curves.iloc[np.flatnonzero(~padding)]


def attempts(curves: pd.DataFrame, notes: list[str]) -> Iterator[pd.DataFrame]:
    """The runs that follow one another in a log. Where one was resumed, the later rows win."""
    starts = _setbacks(curves)
    if starts and first_clash(curves) is None and not _on_other_grids(curves, starts):
        starts = []
    kept, *stretches = (curves.iloc[a:b] for a, b in pairwise([0, *starts, len(curves)]))
    for later in stretches:
        first, end = later["step"].iloc[0], kept["step"].max()
        if len(later) == 1 and later is stretches[-1]:
            notes.append(f"Skipped the last row, whose step goes back to {first:g}.")
        elif _is_another_run(kept, later):
            notes.append(f"The steps start again after {end:g}: read as another run.")
            yield kept
            kept = later
        else:
            notes.append(f"The run resumes at {first:g}. Kept the later rows from there on.")
            kept = pd.concat([kept[kept["step"] < first], later])
    yield kept
