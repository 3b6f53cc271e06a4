"""Chooses the columns that hold the step, the accuracies, the losses and the norm."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from groklab.errors import InputError
from groklab.logs.names import COUNTER, UNNAMED_AXIS, parse_name, words_of
from groklab.logs.numbers import has_values, to_numbers

MAX_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What the user settled. A column's name may be "none", and the step's may be "row"."""

    columns: dict[str, str] = field(default_factory=dict)  # by flag, such as "test_acc"
    run: str | None = None
    steps_per_epoch: float | None = None
    accuracy: str | None = None
    needs_train: bool = True  # or else the test curve will do alone

    def __post_init__(self) -> None:
        if (steps := self.steps_per_epoch) is not None and not 0 < steps <= 1e9:
            raise InputError(f"--steps-per-epoch={steps} must be above 0, up to 1e9.")
        if self.accuracy not in (None, "fraction", "percent"):
            raise InputError(f"--accuracy={self.accuracy} must be fraction or percent.")


def listed(names: Iterable[object]) -> str:
    ranked = sorted(map(str, names), key=lambda name: parse_name(name).metric != "acc")
    return ", ".join(map(repr, ranked[:MAX_LISTED])) + ", …" * (len(ranked) > MAX_LISTED)


def named(frame: pd.DataFrame, name: str, flag: str) -> str:
    """The column that a flag names, in any letter case and punctuation, or by its position."""
    spellings = (words_of(name), ("column", name))
    alike = [name] if name in frame else [c for c in frame.columns if words_of(c) in spellings]
    if len(alike) != 1:
        raise InputError(f"{flag} {name} is not one of its columns: {listed(frame)}")
    return str(alike[0])


def by_position(frame: pd.DataFrame, flags: Flags) -> Flags:
    """Without a header, only a count beside two rising curves, the first ahead, is plain."""
    if frame.columns[0] != "column 1" or flags.columns.keys() & {"test_acc", "test_loss"}:
        return flags
    if frame.shape[1] == 3 and not flags.columns:
        steps, train, test = (pd.Series(to_numbers(frame[name])).dropna() for name in frame)
        rises = all(len(v) > 1 and v[1:].mean() > v.iloc[0] for v in (steps, train))
        lags = rises and len(test) and train.mean() > test.mean() > test.iloc[0] - 0.02
        is_rate = test.is_monotonic_decreasing or test.max() < 0.1  # a learning rate's schedule
        if lags and not is_rate and (max(train.max(), test.max()) < 1.001 or test.max() > 90):
            return replace(flags, columns={"step": "1", "train_acc": "2", "test_acc": "3"})
    raise InputError(
        f"it has no header. Name its {frame.shape[1]} columns by position, as in "
        "--step 1 --train-acc 2 --test-acc 3, or with --train-loss and --test-loss"
    )


def _candidates(frame: pd.DataFrame, metric: str, *splits: str | None) -> list[str]:
    """Without those that hold one value where others hold a curve, such as a final test."""
    names = [n for n in frame.columns if (p := parse_name(n)).metric == metric and not p.derived]
    names = [name for name in names if not splits or parse_name(name).split in splits]
    counts = {name: has_values(frame[name]).sum() for name in names}
    curves = [name for name in names if counts[name] > max(1, max(counts.values()) / 1000)]
    return curves or [name for name in names if counts[name]]


def _of_split(frame: pd.DataFrame, metric: str, split: str) -> list[str]:
    """Keras and Hugging Face name no split for the training set, as in accuracy and loss."""
    names = _candidates(frame, metric, split, None if split == "train" else split)
    return [n for n in names if parse_name(n).split] or [n for n in names if not parse_name(n).rest]


def _without_copies(frame: pd.DataFrame, names: list[str]) -> list[str]:
    return [n for i, n in enumerate(names) if not any(frame[n].equals(frame[m]) for m in names[:i])]


def _best(frame: pd.DataFrame, names: list[str]) -> list[str]:
    """Plain names before qualified ones, and a whole split's figure before a batch's."""

    def rank(name: str) -> tuple[bool, int]:
        words = set(words_of(name))
        whole = bool(words & {"full", "epoch"}) - bool(words & {"step", "batch"})
        return not parse_name(name).rest, whole

    return _without_copies(frame, [name for name in names if rank(name) == max(map(rank, names))])


def _choose(frame: pd.DataFrame, names: list[str], what: str, flag: str, notes: list[str]) -> str:
    if len(best := _best(frame, names)) > 1:
        raise InputError(f"the {what} could be {listed(best)}. Choose with {flag} COLUMN")
    if others := [name for name in _without_copies(frame, names) if name not in best]:
        notes.append(f"Took {best[0]!r} and not {listed(others)}. {flag} chooses another.")
    return best[0] if best else ""


def _curve(frame: pd.DataFrame, split: str, metric: str, notes: list[str]) -> str:
    what, flag = f"{split} {metric.replace('acc', 'accuracy')}", f"--{split}-{metric}"
    if chosen := _choose(frame, _of_split(frame, metric, split), what, flag, notes):
        return chosen
    can_lack = split == "train" or (metric == "acc" and _of_split(frame, "loss", split))
    without = f", or go without by {flag} none" if can_lack else ""
    advice = f"Choose with {flag} COLUMN{without}. The columns are {listed(frame)}"
    raise InputError(f"no column is named as the {what}. {advice}")


def _loss_beside(frame: pd.DataFrame, split: str, accuracy: str) -> str:
    """Beside an accuracy, a loss that is in doubt is left out."""
    names = [name for name in _of_split(frame, "loss", split) if not parse_name(name).rest]
    matching = [n for n in names if len(set(words_of(n)) - set(words_of(accuracy))) == 1]
    return best[0] if len(best := _best(frame, matching or names)) == 1 else ""


def _norm(frame: pd.DataFrame, notes: list[str]) -> str:
    def is_clear(name: str) -> bool:
        # A penalty may be called l2, and a kind of layer norm. Neither changes as a curve does.
        is_vague = (words := words_of(name)) == ("norm",) or ("l2" in words and "norm" not in words)
        is_setting = is_vague and 2 * frame[name].nunique() <= has_values(frame[name]).sum()
        # PyTorch's gradient clipping calls its result total_norm.
        return not (parse_name(name).rest or is_setting or words == ("total", "norm"))

    if (names := _candidates(frame, "norm")) and not any(map(is_clear, names)):
        advice = f"--norm can name {listed(names[:3])}"
        notes.append(f"No column is clearly the norm of all weights. {advice}.")
    return _choose(frame, list(filter(is_clear, names)), "weight norm", "--norm", notes)


def choose_columns(frame: pd.DataFrame, flags: Flags, notes: list[str]) -> dict[str, str]:
    """The column for each key of the trace that the log has."""
    chosen = {}
    for key, name in flags.columns.items():
        flag = "--" + key.replace("_", "-")
        chosen[key] = "" if key == "step" or name.lower() == "none" else named(frame, name, flag)
    has_loss = chosen.get("test_loss", _of_split(frame, "loss", "test"))
    metric = "acc" if chosen.get("test_acc", _candidates(frame, "acc") or not has_loss) else "loss"
    test = chosen.get(f"test_{metric}") or _curve(frame, "test", metric, notes)
    chosen[f"test_{metric}"], key = test, f"train_{metric}"
    if key not in chosen and (flags.needs_train or _of_split(frame, metric, "train")):
        chosen[key] = _curve(frame, "train", metric, notes)
    if chosen.get(key) == test:
        raise InputError(f"{test!r} cannot be both curves. Name the other with --train-{metric}")
    columns = {}
    for split in ("train", "test"):
        accuracy = chosen.get(f"{split}_acc", "")
        columns[f"{split}_loss"] = chosen.get(f"{split}_loss", _loss_beside(frame, split, accuracy))
        columns[f"{split}_acc"] = accuracy
    columns["weight_norm"] = chosen["norm"] if "norm" in chosen else _norm(frame, notes)
    return {key: name for key, name in columns.items() if name}


def _axis_column(frame: pd.DataFrame, measured: np.ndarray) -> str | None:
    def axes(metric: str, *qualifiers: str) -> list[str]:
        names = [n for n in _candidates(frame, metric) if {*parse_name(n).rest} <= {*qualifiers}]
        covering = [name for name in names if has_values(frame[name])[measured].mean() > 0.6]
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
        return best[0] if best else COUNTER if COUNTER in frame else None
    # pandas numbers rows from 0, whatever lies between them.
    numbers = np.unique(to_numbers(frame[UNNAMED_AXIS], counts=True))
    return None if (numbers == np.arange(len(numbers))).all() else UNNAMED_AXIS


def choose_axis(frame: pd.DataFrame, measured: np.ndarray, flags: Flags) -> str | None:
    """Without a column, each run's rows are counted."""
    if given := flags.columns.get("step"):
        return named(frame, given, "--step") if given in frame or given.lower() != "row" else None
    if not ((name := _axis_column(frame, measured)) or flags.steps_per_epoch):
        rows = "or count rows as epochs 1, 2, 3 with --step row or --steps-per-epoch N"
        raise InputError(f"it has no step axis. Give --step one of {listed(frame)}, {rows}")
    return name
