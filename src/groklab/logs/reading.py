"""Reads a log file into traces, and says what it chose."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from groklab.config.keys import EXTRA, Settings
from groklab.config.overrides import parse_value
from groklab.config.schema import MAX_SEED
from groklab.errors import InputError
from groklab.logs.columns import Flags, choose_axis, choose_columns, listed, named
from groklab.logs.curves import Columns, attempts, merged, take, without_padding
from groklab.logs.formats import read_frame
from groklab.logs.layouts import Labels, by_column_label, on_one_axis, widened
from groklab.logs.names import parse_name, words_of
from groklab.logs.nested import RUN_NUMBER, UNNAMED_AXIS
from groklab.logs.numbers import has_percent_sign, has_values, to_numbers
from groklab.logs.row_labels import (
    by_row_label,
    refuse_a_table_of_results,
    run_columns,
    spare_columns,
)
from groklab.logs.settings import config_key, settings_in
from groklab.logs.units import accuracy_unit
from groklab.runs.run import TimeUnit
from groklab.runs.trace import Trace

NOT_MEASURED = -1


@dataclass
class LoggedRun:
    labels: Labels  # what tells it from the file's other runs
    columns: Columns
    time_unit: TimeUnit
    marked_percent: bool
    stated: Settings  # what the log gives for config keys, which an attached config may contradict

    @property
    def settings(self) -> Settings:
        """The labels as keys. Only a seed is a config key, and the rest go under `extra.`."""
        settings: Settings = {}
        has_seed = "seed" in map(config_key, self.labels)
        for name, label in self.labels.items():
            value = parse_value(re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", str(label).strip()))
            value = value if isinstance(value, str) or abs(value) < 2**53 else str(label)
            key = re.sub(r"[^a-z\d_]+", "_", "_".join(words_of(name))).strip("_") or "run"
            is_seed = not isinstance(value, str) and 0 <= value <= MAX_SEED and value % 1 == 0
            if is_seed and (config_key(name) == "seed" or (name == RUN_NUMBER and not has_seed)):
                settings["seed"] = int(value)
            else:
                settings[EXTRA + (key if key[0].isalpha() else f"_{key}")] = value
        return settings

    @property
    def trace(self) -> Trace:
        """Its columns are compact arrays, since a log may have millions of rows."""
        values = {k: array("d", _seven_digits(v).tobytes()) for k, v in self.columns.items()}
        return values | {"step": array("q", self.columns["step"].astype(np.int64).tobytes())}


@dataclass
class Log:
    runs: list[LoggedRun] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _seven_digits(values: np.ndarray) -> np.ndarray:
    """As groklab's own traces. It also makes float32's 0.95 reach a threshold of 0.95."""
    sizes = np.where(np.isfinite(values) & (values != 0), np.abs(values), 1)
    scale = 10.0 ** np.clip(6 - np.floor(np.log10(sizes)), 0, 300)
    rounded: np.ndarray = np.round(values * scale) / scale
    return rounded


def _in_steps(steps: np.ndarray, unit: TimeUnit, flags: Flags) -> tuple[np.ndarray, TimeUnit]:
    if flags.steps_per_epoch and unit == "epoch":
        return np.round(steps * flags.steps_per_epoch), "step"
    return steps, unit


def _measurements(column: pd.Series, notes: list[str]) -> np.ndarray:
    values = to_numbers(column)
    if (values == NOT_MEASURED).any():
        notes.append(f"Read {NOT_MEASURED} in {column.name!r} as not measured.")
        values[values == NOT_MEASURED] = np.nan
    return values


def _note_epochs(epochs: np.ndarray, per_epoch: float, notes: list[str]) -> None:
    if (epochs == 0).any():
        notes.append(
            f"The epochs count from 0, and epoch n is read as step {per_epoch:g} × n. If each was "
            f"logged at its end, the true steps are {per_epoch:g} later."
        )


def _runs_in(frame: pd.DataFrame, flags: Flags, notes: list[str]) -> Iterator[LoggedRun]:
    names = choose_columns(frame, flags, notes)
    columns = {key: _measurements(frame[name], notes) for key, name in names.items()}
    accuracies = [key for key in names if key.endswith("_acc")]
    measured = np.logical_or.reduce([np.isfinite(columns[key]) for key in accuracies])
    tested = np.isfinite(columns["test_acc"])
    if not tested.any():
        raise InputError(f"the column {names['test_acc']!r} has no values")
    if not flags.run:  # before the axis, which such a table may lack
        refuse_a_table_of_results(frame, tested, None)
    axis, steps, unit = choose_axis(frame, measured, flags)
    if not flags.run and steps is not None:
        refuse_a_table_of_results(frame.drop(columns=axis), tested, steps)
    chosen = ", ".join(f"{key} from {name!r}" for key, name in names.items())
    source = {None: "row numbers", UNNAMED_AXIS: "the numbers that label the points"}
    notes.append(f"Took {unit}s from {source.get(axis, repr(axis))}, {chosen}.")
    if flags.steps_per_epoch and unit == "step":
        notes.append(f"--steps-per-epoch is not used, because {axis!r} counts steps.")
    elif flags.steps_per_epoch and steps is not None:
        _note_epochs(steps[measured], flags.steps_per_epoch, notes)
    shared = settings_in(frame)

    usable = measured if steps is None else np.isfinite(list(columns.values())).any(axis=0)
    steps = np.zeros(len(frame)) if steps is None else steps
    if lost := int((measured & ~np.isfinite(steps)).sum()):
        notes.append(f"Skipped {lost} row(s) that have an accuracy and no {unit}.")
    usable = usable & np.isfinite(steps)
    if not np.isfinite(columns["test_acc"][usable]).any():
        raise InputError(f"no row has both {axis!r} and {names['test_acc']!r}")
    steps, time_unit = _in_steps(steps, unit, flags)
    frame, columns = frame[usable], take({"step": steps} | columns, usable)
    wrong = (columns["step"] % 1 != 0) | (columns["step"] < 0) | (columns["step"] >= 2**53)
    if wrong.any():
        advice = "Give --steps-per-epoch N" if unit == "epoch" else "Choose another with --step"
        raise InputError(f"{axis!r} has {columns['step'][wrong][0]:g}, not a count. {advice}")

    spare = spare_columns(frame, [axis, *names.values()])
    if flags.run:
        given = [name for name in flags.run.split(",") if name and name.lower() != "none"]
        keys = [named(frame, name, "--run") for name in given]
    else:
        keys = run_columns(frame, columns, spare, timed=bool(axis))
    marked = _read_percent_signs(columns, {key: frame[names[key]] for key in accuracies})
    advice = "If it holds several runs, tell them apart with --run COLUMN"
    advice += f" ({listed(spare)})" * bool(spare) + ". Otherwise choose another axis with --step"
    for labels, rows in by_row_label(frame, keys):
        own = take(columns, rows)
        if axis is None:
            own["step"] = _count_rows(own, flags)
        own = without_padding(own, notes)
        if np.isfinite(own["test_acc"]).sum() < 2:
            described = ", ".join(f"{name} {label}" for name, label in labels.items())
            notes.append(f"Skipped a run with no curve of test accuracy: {described}.")
            continue
        parts = list(attempts(own, notes))
        if len(parts) > 1:
            _refuse_if_steps_count_within_epochs(frame.iloc[rows], axis)
        stated = _stated_by(frame, rows, shared)
        for number, part in enumerate(parts):
            numbered = {RUN_NUMBER: number} if len(parts) > 1 else {}
            yield LoggedRun(labels | numbered, merged(part, advice), time_unit, marked, stated)


def _stated_by(frame: pd.DataFrame, rows: np.ndarray, shared: Settings) -> Settings:
    """A run's own rows come first. The rest may stand in a line of metadata."""
    names = [name for name in frame.columns if config_key(name) and has_values(frame[name]).any()]
    in_rows = set(map(config_key, names))
    elsewhere = {key: value for key, value in shared.items() if key not in in_rows}
    return elsewhere | settings_in(frame[names].iloc[rows])


def _read_percent_signs(columns: Columns, cells: dict[str, pd.Series]) -> bool:
    """Whether a header shows one. Beside fractions, a cell's 97.5% becomes 0.975."""
    signed = {key: has_percent_sign(column) for key, column in cells.items()}
    if not any((columns[key][~signs] > 1).any() for key, signs in signed.items()):
        for key, signs in signed.items():
            columns[key][signs] /= 100
    return any("%" in str(column.name) and not signed[key].any() for key, column in cells.items())


def _count_rows(columns: Columns, flags: Flags) -> np.ndarray:
    """In a long layout each split has its own rows, so each accuracy counts its own."""
    present = [np.isfinite(columns[key]) for key in columns if key.endswith("_acc")]
    own_rows = not np.all(present, axis=0).any()
    counts = np.max([np.cumsum(p) * p for p in present], axis=0)
    epochs = counts if own_rows else np.arange(1, len(counts) + 1)
    return _in_steps(epochs.astype(float), "epoch", flags)[0]


def _refuse_if_steps_count_within_epochs(frame: pd.DataFrame, axis: str | None) -> None:
    for name in frame.columns:
        if name != axis and parse_name(name).metric == "epoch" and not parse_name(name).rest:
            epochs = pd.Series(to_numbers(frame[name])).dropna()
            if epochs.is_monotonic_increasing and epochs.nunique() > 1:
                raise InputError(
                    f"{axis!r} starts again while {name!r} goes on, so it is no step count. "
                    "Choose an axis with --step"
                )


def read_log(path: Path, flags: Flags) -> Log:
    log = Log()
    try:
        frame = widened(read_frame(path, log.notes), flags.names, log.notes)
        if frame.empty:
            raise InputError("it has no rows")
        for labels, table in by_column_label(frame, flags.names):
            for run in _runs_in(on_one_axis(table), flags, log.notes):
                run.labels = labels | run.labels
                log.runs.append(run)
        if not any(np.isfinite(run.columns["test_acc"]).sum() > 1 for run in log.runs):
            raise InputError("no run has a test accuracy at two steps, so it holds no curve")
        marked = any(run.marked_percent for run in log.runs)
        unit = accuracy_unit([run.columns for run in log.runs], marked, flags.accuracy, log.notes)
    except InputError as error:
        cause = str(error).rstrip(".")
        raise InputError(f"{cause}." if str(path) in cause else f"{path}: {cause}.") from None
    for run in log.runs:
        for key in run.columns.keys() & ({"train_acc", "test_acc"} if unit == "percent" else ()):
            run.columns[key] = run.columns[key] / 100
    log.notes.append(
        f"Read the accuracies as {'percentages' if unit == 'percent' else 'fractions'}."
    )
    if len(log.runs) > 1:
        told = dict.fromkeys(name for run in log.runs for name in run.labels)
        by = ", ".join("their order, as seeds from 0" if n == RUN_NUMBER else repr(n) for n in told)
        log.notes.append(f"Found {len(log.runs)} runs, told apart by {by}.")
    log.notes = list(dict.fromkeys(log.notes))
    return log
