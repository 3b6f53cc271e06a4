"""What a log says of its own config, such as a column or a field named weight_decay."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from groklab.config.keys import EXTRA, Settings
from groklab.config.overrides import parse_value
from groklab.config.schema import MAX_SEED
from groklab.errors import InputError
from groklab.logs.names import RUN_NUMBER, parse_name, spelled, words_of
from groklab.logs.numbers import has_values, to_numbers
from groklab.runs.trace import rounded

Labels = dict[str, Any]

_NAMES = {
    "optimizer.lr": ("lr", "learning rate"),
    "optimizer.weight_decay": ("wd", "weight decay"),
    "task.train_fraction": ("train fraction", "train frac", "frac train", "training fraction"),
    "task.p": ("p", "prime", "modulus"),
    "seed": ("seed", "random seed"),
}
RUN_NAMES = (
    *("run", "run id", "run name", "run group", "run number", "seed", "random seed", "name", "id"),
    *("experiment", "exp", "trial", "model", "config", "condition", "method", "variant"),
)
SETTING_NAMES = ("dropout", "width", "depth", "layers", "init scale", "optimizer", "task", "op")
# These differ between seeds too, so as labels they would give each run a cell of its own.
_RESULT_WORDS = {
    *("time", "timestamp", "date", "seconds", "sec", "elapsed", "duration", "runtime"),
    *("path", "dir", "status", "summary", "final", "best", "t", "grok", "grokked"),
}


def is_setting(path: str) -> bool:
    """As opposed to a result, such as final_acc or summary.seconds."""
    is_measured = parse_name(re.split(r"[./]", path)[-1]).metric not in (None, "norm")
    return not (is_measured or any(w in _RESULT_WORDS or w.isdigit() for w in words_of(path)))


def config_key(name: str) -> str | None:
    last = spelled(re.split(r"[./]", name)[-1])
    return next((key for key, names in _NAMES.items() if last in names), None)


def names_a_run(name: str) -> bool:
    return spelled(name) in RUN_NAMES or config_key(name) == "seed"


def names_a_setting(name: str) -> bool:
    return spelled(name) in SETTING_NAMES or config_key(name) not in (None, "optimizer.lr")


def _held_values(frame: pd.DataFrame) -> Settings:
    """Each peak that most rows have. A rate may warm up, but a schedule has no one value."""
    found: dict[str, set[float]] = {}
    for name in frame.columns:
        with suppress(InputError):  # text, such as lr=cosine
            values, key = pd.Series(to_numbers(frame[name])).dropna(), str(config_key(name))
            is_held = (values == (peak := float(values.max()))).mean() > 0.5 and np.isfinite(peak)
            if is_held and not (peak % 1 and key in ("seed", "task.p")):  # dropout is called p too
                found.setdefault(key, set()).add(rounded(peak) if peak % 1 else int(peak))
    return {key: values.pop() for key, values in found.items() if len(values) == 1}


def stated_by_rows(frame: pd.DataFrame, usable: pd.Index) -> Callable[[np.ndarray], Settings]:
    """A run's own rows come first. The rest may stand in a line of metadata."""
    own = (frame := frame[[name for name in frame.columns if config_key(name)]]).loc[usable]
    in_rows = {config_key(name) for name in own.columns if has_values(own[name]).any()}
    elsewhere = {key: value for key, value in _held_values(frame).items() if key not in in_rows}
    return lambda rows: elsewhere | _held_values(own.iloc[rows])


def labels_as_keys(labels: Labels) -> Settings:
    """Only a seed is a config key, and the rest go under `extra.`."""
    settings: Settings = {}
    seeds = [name for name in labels if config_key(name) == "seed"] or [RUN_NUMBER]
    for name, label in labels.items():
        value = parse_value(re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", str(label).strip()))
        value = value if isinstance(value, str) or abs(value) < 2**53 else str(label)
        key = re.sub(r"[^a-z\d_]+", "_", spelled(name)).strip("_") or "run"
        is_count = not isinstance(value, str) and 0 <= value <= MAX_SEED and value % 1 == 0
        if is_count and name in seeds:
            settings["seed"] = int(value)
        else:
            settings[EXTRA + (key if key[0].isalpha() else f"_{key}")] = value
    return settings
