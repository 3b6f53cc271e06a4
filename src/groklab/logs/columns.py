"""Chooses the columns that hold the step, the accuracies, the losses and the norm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from groklab.errors import InputError
from groklab.logs.names import parse_name, words_of
from groklab.logs.nested import UNNAMED_AXIS
from groklab.logs.numbers import Floats, has_values, to_numbers
from groklab.runs.run import TimeUnit

MAX_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What the user settled. A column's name may be "none", and the step's may be "row"."""

    step: str | None = None
    train_acc: str | None = None
    test_acc: str | None = None
    norm: str | None = None
    run: str | None = None
    steps_per_epoch: float | None = None
    accuracy: Literal["fraction", "percent"] | None = None

    def __post_init__(self) -> None:
        if self.steps_per_epoch is not None and not 0 < self.steps_per_epoch <= 1e9:
            raise InputError(
                f"--steps-per-epoch={self.steps_per_epoch} must be above 0, up to 1e9."
            )
        if self.accuracy not in (None, "fraction", "percent"):
            raise InputError(f"--accuracy={self.accuracy} must be fraction or percent.")

    @property
    def names(self) -> list[str]:
        return [name for name in (self.step, self.train_acc, self.test_acc, self.norm) if name]


def listed(names: Sequence[str]) -> str:
    ranked = sorted(names, key=lambda name: parse_name(name).metric != "acc")
    return ", ".join(map(repr, ranked[:MAX_LISTED])) + ", …" * (len(names) > MAX_LISTED)


def named(frame: pd.DataFrame, name: str, flag: str) -> str:
    """The column that a flag names, in any letter case and punctuation."""
    alike = [name] if name in frame else [c for c in frame.columns if words_of(c) == words_of(name)]
    if len(alike) != 1:
        raise InputError(f"{flag} {name} is not one of its columns: {listed(list(frame.columns))}")
    return str(alike[0])


def _candidates(frame: pd.DataFrame, metric: str, splits: Sequence[str | None]) -> list[str]:
    """Without those that hold one value where others hold a curve, such as a final test."""
    names = [
        name
        for name in frame.columns
        if (parsed := parse_name(name)).metric == metric and parsed.split in splits
        if not parsed.derived
    ]
    counts = {name: has_values(frame[name]).sum() for name in names}
    curves = [name for name in names if counts[name] > max(1, max(counts.values()) / 1000)]
    return curves or [name for name in names if counts[name]]


def _of_split(frame: pd.DataFrame, metric: str, split: str) -> list[str]:
    """Keras and Hugging Face name no split for the training set, as in accuracy and loss."""
    names = _candidates(frame, metric, [split, None] if split == "train" else [split])
    named = [name for name in names if parse_name(name).split]
    return named or [name for name in names if not parse_name(name).rest]


def _without_copies(frame: pd.DataFrame, names: list[str]) -> list[str]:
    return [n for i, n in enumerate(names) if not any(frame[n].equals(frame[m]) for m in names[:i])]


def _best(frame: pd.DataFrame, names: list[str]) -> list[str]:
    """Plain names before qualified ones, and a whole split's figure before a batch's."""

    def rank(name: str) -> tuple[bool, int]:
        words = set(words_of(name))
        whole = bool(words & {"full", "epoch"}) - bool(words & {"step", "batch"})
        return not parse_name(name).rest, whole

    best = max(map(rank, names), default=None)
    return _without_copies(frame, [name for name in names if rank(name) == best])


def _choose(
    frame: pd.DataFrame, names: list[str], what: str, flag: str, notes: list[str]
) -> str | None:
    best = _best(frame, names)
    if len(best) > 1:
        raise InputError(f"the {what} could be {listed(best)}. Choose with {flag} COLUMN")
    if others := [name for name in _without_copies(frame, names) if name not in best]:
        notes.append(f"Took {best[0]!r} and not {listed(others)}. {flag} chooses another.")
    return best[0] if best else None


def _accuracy(frame: pd.DataFrame, split: str, given: str | None, notes: list[str]) -> str | None:
    flag = f"--{split}-acc"
    if given:
        return None if (split, given.lower()) == ("train", "none") else named(frame, given, flag)
    chosen = _choose(frame, _of_split(frame, "acc", split), f"{split} accuracy", flag, notes)
    if chosen is None:
        without = ", or go without by --train-acc none" if split == "train" else ""
        raise InputError(
            f"no column is named as the {split} accuracy. Choose with {flag} COLUMN{without}. "
            f"The columns are {listed(list(frame.columns))}"
        )
    return chosen


def _loss_beside(frame: pd.DataFrame, split: str, accuracy: str | None) -> str | None:
    """No milestone depends on a loss, so one that is in doubt is left out."""
    names = [name for name in _of_split(frame, "loss", split) if not parse_name(name).rest]
    matching = [n for n in names if len(set(words_of(n)) - set(words_of(accuracy or ""))) == 1]
    best = _best(frame, matching or names)
    return best[0] if len(best) == 1 else None


def _could_be_a_setting(column: pd.Series) -> bool:
    """A penalty may be called l2, and a kind of layer norm. Neither changes as a curve does."""
    words = words_of(str(column.name))
    is_vague = words == ("norm",) or ("l2" in words and "norm" not in words)
    return is_vague and 2 * column.nunique() <= has_values(column).sum()


def _norm(frame: pd.DataFrame, given: str | None, notes: list[str]) -> str | None:
    if given:
        return None if given.lower() == "none" else named(frame, given, "--norm")
    names = _candidates(frame, "norm", [None, "train", "test"])
    # PyTorch's gradient clipping calls its result total_norm.
    plain = [n for n in names if not parse_name(n).rest and words_of(n) != ("total", "norm")]
    plain = [name for name in plain if not _could_be_a_setting(frame[name])]
    if names and not plain:
        notes.append(
            f"No column is clearly the norm of all weights. --norm can name {listed(names[:3])}."
        )
    return _choose(frame, plain, "weight norm", "--norm", notes)


def choose_columns(frame: pd.DataFrame, flags: Flags, notes: list[str]) -> dict[str, str]:
    """The column for each key of the trace that the log has."""
    test = _accuracy(frame, "test", flags.test_acc, notes)
    train = _accuracy(frame, "train", flags.train_acc, notes)
    if train == test:
        raise InputError(f"{test!r} cannot be both accuracies. Name the other with --train-acc")
    chosen = {
        "train_loss": _loss_beside(frame, "train", train),
        "train_acc": train,
        "test_loss": _loss_beside(frame, "test", test),
        "test_acc": test,
        "weight_norm": _norm(frame, flags.norm, notes),
    }
    return {key: name for key, name in chosen.items() if name}


def _axis_column(frame: pd.DataFrame, measured: np.ndarray) -> str | None:
    def axes(metric: str, *qualifiers: str) -> list[str]:
        names = _candidates(frame, metric, [None, "train", "test"])
        plain = [name for name in names if set(parse_name(name).rest) <= set(qualifiers)]
        covering = [name for name in plain if has_values(frame[name])[measured].mean() > 0.6]
        varying = [name for name in covering if frame[name][measured].nunique() > 1]
        return _without_copies(frame, covering if measured.sum() == 1 else varying)

    steps, epochs = axes("step"), axes("epoch")
    if not (steps or epochs):
        steps, epochs = axes("step", "checkpoint", "ckpt"), axes("epoch", "checkpoint", "ckpt")
    # W&B's _step counts calls to log, and val_step may count evaluations.
    own = [name for name in steps if name != "_step"]
    best = [name for name in own if "global" in words_of(name)] or own
    if all(parse_name(name).split == "test" for name in best):
        best = _without_copies(frame, epochs + (best or steps))
    if len(best) > 1:
        raise InputError(f"the step could be {listed(best)}. Choose with --step COLUMN")
    if best or UNNAMED_AXIS not in frame:
        return best[0] if best else None
    # pandas numbers rows from 0, whatever lies between them.
    numbers = np.unique(to_numbers(frame[UNNAMED_AXIS], counts=True))
    return None if (numbers == np.arange(len(numbers))).all() else UNNAMED_AXIS


def choose_axis(
    frame: pd.DataFrame, measured: np.ndarray, flags: Flags
) -> tuple[str | None, Floats | None, TimeUnit]:
    """The column, its numbers and their unit. Without a column, each run's rows are counted."""
    if flags.step and (flags.step in frame or flags.step.lower() != "row"):
        name: str | None = named(frame, flags.step, "--step")
    else:
        name = None if flags.step else _axis_column(frame, measured)
    if name is None:
        if not (flags.step or flags.steps_per_epoch):
            raise InputError(
                "it has no step axis. Name one with --step COLUMN, or count rows as epochs 1, 2, 3 "
                "with --step row or --steps-per-epoch N. "
                f"The columns are {listed(list(frame.columns))}"
            )
        return None, None, "epoch"
    values = to_numbers(frame[name], counts=True)
    if name == UNNAMED_AXIS:  # steps are seldom logged one by one, and epochs usually are
        return name, values, "epoch" if (np.diff(np.unique(values)) == 1).all() else "step"
    return name, values, "epoch" if parse_name(name).metric == "epoch" else "step"
