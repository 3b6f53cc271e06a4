"""What a log says of its own config, such as a column or a field named weight_decay."""

import re
from contextlib import suppress

import numpy as np
import pandas as pd

from groklab.config.keys import Settings
from groklab.errors import InputError
from groklab.logs.names import parse_name, words_of
from groklab.logs.numbers import to_numbers
from groklab.runs.trace import rounded

LEARNING_RATE = "optimizer.lr"
_NAMES = {
    LEARNING_RATE: ("lr", "learning rate"),
    "optimizer.weight_decay": ("wd", "weight decay"),
    "task.train_fraction": ("train fraction", "train frac", "frac train", "training fraction"),
    "task.p": ("p", "prime", "modulus"),
    "seed": ("seed", "random seed"),
}

# These differ between seeds too, so as labels they would give each run a cell of its own.
_RESULT_WORDS = {
    *("time", "timestamp", "date", "seconds", "sec", "elapsed", "duration", "runtime"),
    *("path", "dir", "status", "summary", "final", "best", "t", "grok", "grokked"),
}


def is_setting(path: str) -> bool:
    """As opposed to a result, such as final_acc or summary.seconds."""
    words = set(words_of(path))
    is_measured = parse_name(re.split(r"[./]", path)[-1]).metric not in (None, "norm")
    return not (is_measured or words & _RESULT_WORDS or any(word.isdigit() for word in words))


def config_key(name: str) -> str | None:
    spelled = " ".join(words_of(re.split(r"[./]", name)[-1]))
    return next((key for key, names in _NAMES.items() if spelled in names), None)


def _held_value(column: pd.Series) -> float | None:
    """The peak, if most rows have it. A rate may warm up, but a schedule has no one value."""
    with suppress(InputError):  # text, such as lr=cosine
        values = to_numbers(column)
        values = values[np.isfinite(values)]
        if len(values) and (values == values.max()).mean() > 0.5:
            return float(values.max())
    return None


def settings_in(frame: pd.DataFrame) -> Settings:
    found: dict[str, set[float]] = {}
    for name in frame.columns:
        if (key := config_key(name)) and (value := _held_value(frame[name])) is not None:
            if value.is_integer():
                found.setdefault(key, set()).add(int(value))
            elif key not in ("seed", "task.p"):  # a dropout rate is called p too
                found.setdefault(key, set()).add(rounded(value))
    return {key: values.pop() for key, values in found.items() if len(values) == 1}
