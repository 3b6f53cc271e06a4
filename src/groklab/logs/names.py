"""What a column's name says that it holds."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

AXES, MEASURES = ("step", "epoch"), ("acc", "loss")
# Names for what a log leaves unnamed.
UNNAMED_AXIS, COUNTER, RUN_LABEL, RUN_NUMBER = "(header)", "(counter)", "run", "(run number)"


def _meaning(**groups: str) -> dict[str, str]:
    return {word: meaning for meaning, words in groups.items() for word in words.split()}


SPLITS = _meaning(
    train="train training trn tr",
    test="test testing tst te val valid validation eval evaluation evaluating dev heldout holdout",
)
METRICS = _meaning(
    acc="acc accs accuracy accuracies acc1 match em",
    loss="loss losses mse rmse mae",
    norm="norm norms wn wnorm l2",
    step="step steps iter iters iteration iterations update updates",
    epoch="epoch epochs",
)
# Words that add nothing, so that a name with them is still the plain quantity.
_FILLERS = {
    "any": "metric metrics history hist log logs list curve data value values set of",
    "acc": "pct percent percentage top1 categorical sparse epoch step batch full",
    "loss": "epoch step batch full",
    "norm": "weight weights w param params parameter parameters model total epoch step",
    "step": "global trainer optimizer optimization optim opt gradient num number",
}
# Words for something derived from the quantity, which must never stand in for it.
DERIVED = {
    *("best", "max", "min", "final", "last", "std", "sd", "sem", "var", "ci", "gap", "diff"),
    *("smooth", "smoothed", "ema", "top3", "top5", "top10", "acc5", "threshold", "per", "time"),
    *("grad", "grads", "sq", "squared", "restricted", "excluded"),
}
# Words for how a quantity is measured. They qualify it, and never label a run.
KINDS = {
    *("token", "tokens", "char", "digit", "seq", "sequence", "answer", "exact", "match", "em"),
    *("balanced", "macro", "micro", "weighted", "checkpoint", "ckpt", "log", "mse", "rmse", "mae"),
}

_RUN_TOGETHER = re.compile(r"(train|test|val|valid|weight|global)(acc|accuracy|loss|norm|step)s?")
_WORD = re.compile(r"(?:[A-Z]+(?![a-z])|[A-Z]?[a-z]+)(?:[\d.]*\d)?|[\d.]*\d|[^\W_]+")


@lru_cache(maxsize=4096)
def words_of(name: str) -> tuple[str, ...]:
    """The names valAcc, "Val. acc (%)" and VAL_ACC all give ("val", "acc")."""
    words: list[str] = []
    for word in _WORD.findall(re.sub(r"(?i)(top|acc)[-_@ ]?(\d+)\b", r"\1\2", name)):
        joined = _RUN_TOGETHER.fullmatch(word.lower())
        words += joined.groups() if joined else [word.lower()]
    return tuple(words)


def spelled(name: str) -> str:
    return " ".join(words_of(name))


class Name(NamedTuple):
    metric: str | None
    split: str | None
    rest: tuple[str, ...]  # words that are not understood, such as a run's label
    derived: bool
    is_measure: bool  # an accuracy or a loss, and nothing derived from one


@lru_cache(maxsize=4096)
def parse_name(name: str) -> Name:
    words = words_of(name)
    found = {METRICS.get(word) for word in words}
    # In "train_acc_epoch" the epoch is a detail, so the order matters.
    metric = next((m for m in ("acc", "loss", "norm", "step", "epoch") if m in found), None)
    named = [word for word in words if word in SPLITS]
    # Hugging Face puts eval_ before every set that it evaluates, as in eval_train_accuracy.
    splits = {SPLITS[word] for word in (named[1:] if named[:1] == ["eval"] else []) or named}
    understood = {*SPLITS, *_FILLERS["any"].split(), *_FILLERS.get(metric or "", "").split()}
    understood |= {word for word in words if METRICS.get(word, "") == metric} - KINDS
    if metric in ("loss", "norm") and "log" in words_of(re.split(r"[./]", name)[-1]):
        understood.remove("log")  # a logarithm, and not a folder
    rest = tuple(word for word in words if word not in understood)
    derived = len(splits) > 1 or not DERIVED.isdisjoint(words)
    split = splits.pop() if len(splits) == 1 else None
    return Name(metric, split, rest, derived, metric in MEASURES and not derived)


def judged_by(names: Iterable[str]) -> str:
    return "acc" if any(parse_name(name).metric == "acc" for name in names) else "loss"
