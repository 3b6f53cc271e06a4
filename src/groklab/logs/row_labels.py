"""Tells apart the runs that share a table's columns, by the labels in its rows."""

from collections.abc import Collection, Iterator
from unicodedata import normalize

import numpy as np
import pandas as pd

from groklab.errors import InputError
from groklab.logs.curves import Columns, first_clash, starts_afresh
from groklab.logs.layouts import MAX_LABELS, Labels, is_row_number
from groklab.logs.names import parse_name, words_of
from groklab.logs.nested import RUN_NUMBER
from groklab.logs.numbers import has_values
from groklab.logs.settings import LEARNING_RATE, config_key, is_setting

RUN_NAMES = (
    *("run", "run id", "run name", "run group", "run number", "seed", "name", "id"),
    *("experiment", "exp", "trial", "model", "config", "condition", "method", "variant"),
)
SETTING_NAMES = ("dropout", "width", "depth", "layers", "init scale", "optimizer", "task", "op")
DISORDER = 0.25
ONE_RUN = "If it is the log of one run, give --run none"


def _names_a_run(name: str) -> bool:
    return " ".join(words_of(name)) in RUN_NAMES or config_key(name) == "seed"


def _names_a_setting(name: str) -> bool:
    return " ".join(words_of(name)) in SETTING_NAMES or config_key(name) not in (
        None,
        LEARNING_RATE,
    )


def _is_index(column: pd.Series) -> bool:
    words = words_of(str(column.name))
    return words[:1] in (("unnamed",), ("header",)) or (words == ("id",) and is_row_number(column))


def spare_columns(frame: pd.DataFrame, used: Collection[str | None]) -> list[str]:
    """Those that could hold a label. A setting may be named like a norm, as l2 is."""
    return [n for n in frame.columns if n not in used and parse_name(n).metric in (None, "norm")]


def refuse_a_table_of_results(
    frame: pd.DataFrame, tested: np.ndarray, steps: np.ndarray | None
) -> None:
    """With a row per run, the settings change from row to row, or the steps are in no order."""
    spare = [
        name for name in frame.columns if not (parse_name(name).metric or _is_index(frame[name]))
    ]
    falls = 0.0  # the share of a run's rows at which its step goes back
    if steps is not None:
        runs = [frame[name][tested].to_numpy() for name in spare if _names_a_run(name)]
        own = pd.Series(steps[tested])
        falls = ((own.groupby(runs).diff() if runs else own.diff()).dropna() < 0).mean()

    def could_label(name: str) -> bool:
        if config_key(name) == LEARNING_RATE:  # in rising steps, it is a schedule
            return falls >= DISORDER
        return _names_a_run(name) or _names_a_setting(name) or DISORDER <= falls < 1

    names = [name for name in spare if could_label(name) and frame[name][tested].nunique() > 1]
    if names and 2 * len(frame[names][tested].drop_duplicates()) > tested.sum():
        raise InputError(
            f"it looks like a table of results, with a row per {' and '.join(map(repr, names))}. "
            f"Milestones need each run's curve. {ONE_RUN}"
        )


def _rows_by_label(codes: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(codes[order])) + 1)


def _in_blocks(codes: np.ndarray, steps: np.ndarray) -> bool:
    """The label changes only where the steps go back, and each is there from the start."""
    if (np.diff(steps)[np.diff(codes) != 0] >= 0).any():
        return False
    return all(starts_afresh(steps[rows], steps.min()) for rows in _rows_by_label(codes))


def _side_by_side(codes: np.ndarray, steps: np.ndarray) -> bool:
    groups = _rows_by_label(codes)
    return bool(max(steps[g].min() for g in groups) < min(steps[g].max() for g in groups))


def _untangles(codes: np.ndarray, steps: np.ndarray, accuracies: np.ndarray) -> bool:
    """The labels run side by side, and the curve zigzags between them."""

    def travel(rows: np.ndarray) -> float:
        return float(np.abs(np.diff(accuracies[rows[np.argsort(steps[rows])]])).sum())

    apart = sum(map(travel, _rows_by_label(codes)))
    return _side_by_side(codes, steps) and apart < 0.75 * travel(np.arange(len(steps)))


def _with_their_settings(frame: pd.DataFrame, keys: list[str], few: list[str]) -> list[str]:
    """Adds what is constant within each run. A run's position counts only if nothing else tells."""

    def count(names: list[str]) -> int:
        return len(frame[names].drop_duplicates()) if names else 1

    runs = count(keys)
    own = [n for n in few if n in keys or (is_setting(n) and count([*keys, n]) == runs)]
    named = [name for name in own if name != RUN_NUMBER]
    return named if count(named) == runs else own


def run_columns(
    frame: pd.DataFrame, columns: Columns, spare: list[str], *, timed: bool
) -> list[str]:
    """Those that name a run, and settings whose every value has a curve from the start."""
    tested = np.isfinite(columns["test_acc"])
    steps, accuracies = columns["step"][tested], columns["test_acc"][tested]
    clashes = first_clash(columns) is not None
    first = columns["step"] == columns["step"].min()
    counts = {name: frame[name].nunique() for name in spare}
    few = [n for n in spare if 1 < counts[n] <= len(frame) / 2 and has_values(frame[n]).all()]
    found: list[str] = []
    doubtful: list[str] = []
    for name in few:
        codes = pd.factorize(frame[name][tested])[0]
        if _names_a_run(name) and (clashes or codes.any()):
            # A run may get a new id when it resumes, and its parts then follow one another.
            is_clear = clashes or name == RUN_NUMBER or _side_by_side(codes, steps)
            (found if is_clear else doubtful).append(name)
        elif not timed:
            doubtful += [name] * _names_a_setting(name)
        elif codes.any() and counts[name] <= MAX_LABELS:
            all_start = clashes and frame[name][first].nunique() == counts[name]
            if all_start or _in_blocks(codes, steps):
                found.append(name)
            elif not clashes and _untangles(codes, steps, accuracies):
                doubtful.append(name)
    if doubtful and not found:
        raise InputError(
            f"{doubtful[0]!r} could tell several runs apart. "
            f"If it does, give --run {doubtful[0]}. {ONE_RUN}"
        )
    return _with_their_settings(frame, found, few) if found else []


def _one_spelling(column: pd.Series) -> np.ndarray:
    """A number per label, whatever its letter case, spacing or Unicode form."""
    codes, labels = pd.factorize(column, use_na_sentinel=False)
    spelled = [normalize("NFKC", " ".join(str(label).split())).casefold() for label in labels]
    return pd.factorize(np.array(spelled, object))[0][codes]


def by_row_label(frame: pd.DataFrame, keys: list[str]) -> Iterator[tuple[Labels, np.ndarray]]:
    """Each run's labels and row numbers, in the order of the file."""
    if not keys:
        yield {}, np.arange(len(frame))
        return
    groups = frame.groupby([_one_spelling(frame[key]) for key in keys], sort=False).indices
    if len(groups) > MAX_LABELS:
        raise InputError(
            f"{', '.join(keys)} would make over {MAX_LABELS:,} runs, which is the limit"
        )
    for rows in sorted(groups.values(), key=lambda rows: rows[0]):
        yield {key: frame[key].iloc[rows[0]] for key in keys}, np.asarray(rows)
