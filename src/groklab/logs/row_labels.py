"""Tells apart the runs that share a table's columns, by the labels in its rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from groklab.errors import InputError
from groklab.logs.curves import first_clash, judged, starts_afresh, tested
from groklab.logs.layouts import MAX_LABELS, is_row_number
from groklab.logs.names import RUN_NUMBER, parse_name, spelled
from groklab.logs.numbers import as_text, has_values, to_numbers
from groklab.logs.settings import Labels, config_key, is_setting, names_a_run, names_a_setting

DISORDER = 0.25
ONE_RUN = "If it is the log of one run, give --run none"


def _is_index(column: pd.Series) -> bool:
    name = spelled(str(column.name))
    return name.startswith(("unnamed", "header")) or (name == "id" and is_row_number(column))


def refuse_results(frame: pd.DataFrame, rows: np.ndarray, steps: np.ndarray | None = None) -> None:
    """With a row per run, the settings change from row to row, or the steps are in no order."""
    names = [n for n in frame.columns if not (parse_name(n).metric or _is_index(frame[n]))]
    spare = frame.loc[rows, names]
    falls = 0.0  # the share of a run's rows at which its step goes back
    if steps is not None:
        runs = [spare[name].to_numpy() for name in spare.columns if names_a_run(name)]
        own = pd.Series(steps[rows])
        falls = ((own.groupby(runs).diff() if runs else own.diff()).dropna() < 0).mean()

    def could_label(name: str) -> bool:
        if config_key(name) == "optimizer.lr":  # in rising steps, it is a schedule
            return falls >= DISORDER
        return names_a_run(name) or names_a_setting(name) or DISORDER <= falls < 1

    names = [name for name in spare.columns if could_label(name) and spare[name].nunique() > 1]
    if names and 2 * len(spare[names].drop_duplicates()) > len(spare):
        cause = f"it looks like a table of results, with a row per {' and '.join(map(repr, names))}"
        raise InputError(f"{cause}. Milestones need each run's curve. {ONE_RUN}")


def refuse_steps_within_epochs(frame: pd.DataFrame, axis: str | None) -> None:
    for name in frame.columns:
        if name != axis and parse_name(name).metric == "epoch" and not parse_name(name).rest:
            epochs = pd.Series(to_numbers(frame[name])).dropna()
            if epochs.is_monotonic_increasing and epochs.nunique() > 1:
                cause = f"{axis!r} starts again while {name!r} goes on, so it is no step count"
                raise InputError(f"{cause}. Choose an axis with --step")


def _in_blocks(codes: np.ndarray, steps: pd.Series) -> bool:
    """The label changes only where the steps go back, and each is there from the start."""
    starts = (starts_afresh(own.to_numpy(), steps.min()) for _, own in steps.groupby(codes))
    return bool((np.diff(steps)[np.diff(codes) != 0] < 0).all() and all(starts))


def _side_by_side(codes: np.ndarray, steps: pd.Series) -> bool:
    return bool(steps.groupby(codes).min().max() < steps.groupby(codes).max().min())


def _untangles(codes: np.ndarray, steps: pd.Series, values: pd.Series) -> bool:
    """The labels run side by side, and the curve zigzags between them."""
    values = values.iloc[order := np.argsort(steps.to_numpy())]
    apart = values.groupby(codes[order]).diff().abs().sum()
    return _side_by_side(codes, steps) and bool(apart < 0.75 * values.diff().abs().sum())


def run_columns(frame: pd.DataFrame, curves: pd.DataFrame, timed: bool) -> list[str]:
    """Those that name a run, and settings whose every value has a curve from the start."""
    rows, first = tested(curves), (curves["step"] == curves["step"].min()).to_numpy()
    steps, values = curves["step"][rows], curves[judged(curves)[-1]][rows]
    counts = {name: frame[name].nunique() for name in frame.columns}
    few = [n for n in counts if 1 < counts[n] <= len(frame) / 2 and has_values(frame[n]).all()]
    clashes = few and first_clash(curves) is not None
    found, doubtful = list[str](), list[str]()
    for name in few:
        codes = pd.factorize(frame[name][rows])[0]
        if names_a_run(name) and (clashes or codes.any()):
            # A run may get a new id when it resumes, and its parts then follow one another.
            is_clear = clashes or name == RUN_NUMBER or _side_by_side(codes, steps)
            (found if is_clear else doubtful).append(name)
        elif not timed:
            doubtful += [name] * names_a_setting(name)
        elif codes.any() and counts[name] <= MAX_LABELS:
            all_start = clashes and frame[name][first].nunique() == counts[name]
            if all_start or _in_blocks(codes, steps):
                found.append(name)
            elif not clashes and _untangles(codes, steps, values):
                doubtful.append(name)
    if doubtful and not found:
        advice = f"If it does, give --run {doubtful[0]}. {ONE_RUN}"
        raise InputError(f"{doubtful[0]!r} could tell several runs apart. {advice}")

    def count(names: list[str]) -> int:
        return len(frame[names].drop_duplicates()) if names else 1

    # What is constant within each run labels it too. Its position counts only if nothing else does.
    runs = count(found)
    own = [n for n in few if n in found or (is_setting(n) and count([*found, n]) == runs)]
    return named if count(named := [name for name in own if name != RUN_NUMBER]) == runs else own


def by_row_label(frame: pd.DataFrame, keys: list[str]) -> Iterator[tuple[Labels, np.ndarray]]:
    """Each run's labels and rows, whatever a label's letter case, spacing or Unicode form."""
    spellings = []
    for codes, labels in (pd.factorize(frame[key], use_na_sentinel=False) for key in keys):
        text = as_text(pd.Series(labels)).str.replace(r"\s+", " ", regex=True).str.normalize("NFKC")
        spellings.append(pd.factorize(text.str.casefold())[0][codes])
    groups = frame.groupby(spellings or np.zeros(len(frame))).indices
    if len(groups) > MAX_LABELS:
        raise InputError(f"{', '.join(keys)} would make more than the limit of {MAX_LABELS:,} runs")
    for rows in sorted(groups.values(), key=lambda rows: rows[0]):
        yield {key: frame[key].iloc[rows[0]] for key in keys}, np.asarray(rows)
