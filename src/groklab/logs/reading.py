"""Reads a log into traces, and says what it chose."""

from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from groklab.config.keys import Settings
from groklab.errors import InputError
from groklab.logs import row_labels
from groklab.logs.columns import Flags, by_position, choose_axis, choose_columns, listed, named
from groklab.logs.curves import attempts, first_clash, judged, tested, without_padding
from groklab.logs.formats import read_frame
from groklab.logs.layouts import by_column_label, on_one_axis, widened
from groklab.logs.names import COUNTER, RUN_NUMBER, UNNAMED_AXIS, parse_name
from groklab.logs.nested import flat_frame
from groklab.logs.numbers import to_numbers
from groklab.logs.settings import Labels, labels_as_keys, stated_by_rows
from groklab.logs.units import as_fractions, read_percent_signs
from groklab.runs.run import TimeUnit
from groklab.runs.trace import Trace

Timed = tuple[pd.DataFrame, Mapping[str, str | None], TimeUnit]

NOT_MEASURED = -1
CALLS = "_step"
_SOURCES = {None: "row numbers", UNNAMED_AXIS: "the points' labels", COUNTER: "the unnamed counter"}


@dataclass
class LoggedRun:
    labels: Labels  # what tells it from the file's other runs
    curves: pd.DataFrame
    time_unit: TimeUnit
    stated: Settings  # what the log gives for config keys, which an attached config may contradict

    @property
    def settings(self) -> Settings:
        return labels_as_keys(self.labels)

    @property
    def trace(self) -> Trace:
        """Compact, for millions of rows. With seven digits, float32's 0.95 reaches 0.95."""
        values = self.curves.to_numpy()
        scale = 10.0 ** np.clip(6 - np.floor(np.log10(np.abs(values) + (values == 0))), 0, 300)
        columns = zip(self.curves.columns, (np.round(values * scale) / scale).T, strict=True)
        steps = array("q", self.curves["step"].to_numpy(np.int64).tobytes())
        return {key: array("d", column.tobytes()) for key, column in columns} | {"step": steps}


def _measurements(column: pd.Series, notes: list[str]) -> np.ndarray:
    if ((values := to_numbers(column)) == NOT_MEASURED).any():
        notes.append(f"Read {NOT_MEASURED} in {column.name!r} as not measured.")
    return np.where(np.isfinite(values) & (values != NOT_MEASURED), values, np.nan)


def _unit(axis: str | None, counts: np.ndarray, flags: Flags) -> TimeUnit:
    if axis and (axis in _SOURCES or axis.startswith("column ")):
        # Steps are seldom logged one by one, and epochs usually are.
        by_one = (np.diff(np.unique(counts[np.isfinite(counts)])) == 1).all()
        return "epoch" if by_one or (flags.steps_per_epoch and axis != UNNAMED_AXIS) else "step"
    return "step" if axis and parse_name(axis).metric != "epoch" else "epoch"


def _scale(unit: str, axis: str | None, from_0: bool, steps: float, notes: list[str]) -> float:
    """The steps in each count of the axis, or 0 where they are not given or do not apply."""
    if axis == CALLS:
        advice = "If a call came every N steps, give --steps-per-epoch N"
        read = f"Each is read as {steps:g} steps" if steps else f"Each is read as a step. {advice}"
        notes.append(f"W&B's Step counts calls to log, unless each call gave its step. {read}.")
    elif steps and unit == "step":
        notes.append(f"--steps-per-epoch is not used, because {axis!r} counts steps.")
    elif steps and axis and from_0:
        late = f"If each was logged at its end, the true steps are {steps:g} later"
        notes.append(f"The epochs count from 0, and epoch n is read as step {steps:g} × n. {late}.")
    return steps if unit == "epoch" or axis == CALLS else 0


def _count_rows(curves: pd.DataFrame) -> pd.Series:
    """In a long layout each split has its own rows, so each curve counts its own."""
    present = curves[judged(curves)].notna()
    counts = (present.cumsum() * present).max(axis=1)
    return present.any(axis=1).cumsum() if present.all(axis=1).any() else counts


def _timed(frame: pd.DataFrame, flags: Flags, notes: list[str]) -> Timed:
    """Every row's step and values, the columns that they came from, and the steps' unit."""
    names = choose_columns(frame, flags, notes)
    curves = pd.DataFrame({key: _measurements(frame[name], notes) for key, name in names.items()})
    read_percent_signs(curves, frame, names)
    test, measured = names[judged(names)[-1]], curves[judged(names)].notna().any(axis=1).to_numpy()
    if "test_acc" not in names and (curves["test_loss"] < 0).any():
        raise InputError(f"{test!r} is negative, as a logarithm would be. Save the loss itself")
    if not flags.run:  # before the axis, which such a table may lack
        row_labels.refuse_results(frame, tested(curves))
    axis = choose_axis(frame, measured, flags) if measured.any() else None
    counts = to_numbers(frame[axis], counts=True) if axis else np.where(measured, 0, np.nan)
    if not (tested(curves) & np.isfinite(counts)).any():
        raise InputError(f"no row has both a step and a value of {test!r}")
    if axis and not flags.run:
        row_labels.refuse_results(frame.drop(columns=axis), tested(curves), counts)
    unit = _unit(axis, counts, flags)
    chosen = ", ".join(f"{key} from {name!r}" for key, name in names.items())
    notes.append(f"Took {unit}s from {_SOURCES.get(axis, repr(axis))}, {chosen}.")
    if lost := int((measured & ~np.isfinite(counts)).sum()):
        notes.append(f"Skipped {lost} row(s) that have a value and no {unit}.")
    scale = _scale(unit, axis, 0 in counts[measured], flags.steps_per_epoch or 0, notes)
    curves.insert(0, "step", np.round(counts * scale) if scale else counts)
    steps = curves["step"][(curves.notna().sum(axis=1) > 1) & np.isfinite(counts)]
    if len(wrong := steps[(steps % 1 != 0) | (steps < 0) | (steps >= 2**53)]):
        advice = "Give --steps-per-epoch N" if unit == "epoch" else "Choose another with --step"
        raise InputError(f"{axis!r} has {wrong.iloc[0]:g}, not a count. {advice}")
    return curves.loc[steps.index], names | {"step": axis}, "step" if scale else unit


def _runs_in(frame: pd.DataFrame, flags: Flags, notes: list[str]) -> Iterator[LoggedRun]:
    curves, names, unit = _timed(frame, flags, notes)
    stated, axis = stated_by_rows(frame, curves.index), names["step"]
    frame = frame.loc[curves.index]
    # A setting may be named like a norm, as l2 is.
    spare = [n for n in frame if parse_name(n).metric in (None, "norm") and n not in names.values()]
    given = [name for name in (flags.run or "").split(",") if name and name.lower() != "none"]
    keys = [named(frame, name, "--run") for name in given]
    keys = keys if flags.run else row_labels.run_columns(frame[spare], curves, timed=bool(axis))
    for labels, rows in row_labels.by_row_label(frame, keys):
        own, scale = curves.iloc[rows], flags.steps_per_epoch or 1.0
        own = own if axis else own.assign(step=np.round(_count_rows(own) * scale))
        if tested(own := without_padding(own, notes)).sum() < 2:
            described = ", ".join(f"{name} {label}" for name, label in labels.items())
            notes.append(f"Skipped a run with no test curve: {described}.")
            continue
        if len(parts := list(attempts(own, notes))) > 1:
            row_labels.refuse_steps_within_epochs(frame.iloc[rows], axis)
        for number, part in enumerate(parts):
            if (step := first_clash(part)) is not None:
                advice = f"Tell runs apart with --run {listed(spare) or 'COLUMN'}, or change --step"
                raise InputError(f"it has different values at the same step, {step:g}. {advice}")
            numbered = labels | ({RUN_NUMBER: number} if len(parts) > 1 else {})
            merged = part.groupby("step", as_index=False).last()  # as Lightning's rows per split
            yield LoggedRun(numbered, merged, unit, stated(rows))


def read_log(source: Path | pd.DataFrame, flags: Flags) -> tuple[list[LoggedRun], list[str]]:
    runs, notes = list[LoggedRun](), list[str]()
    frame = read_frame(source, notes) if isinstance(source, Path) else flat_frame(source)
    if (frame := widened(frame, flags.columns.values(), notes)).empty:
        raise InputError("it has no rows")
    flags = by_position(frame, flags)
    for labels, table in by_column_label(frame, flags.columns.values()):
        found = _runs_in(on_one_axis(table), flags, notes)
        runs += [replace(run, labels=labels | run.labels) for run in found]
    if not any(tested(run.curves).sum() > 1 for run in runs):
        raise InputError("no run has a test value at two steps, so it holds no curve")
    if accuracies := [run.curves for run in runs if "test_acc" in run.curves]:
        as_fractions(accuracies, flags.accuracy, notes)
    if len(runs) > 1:
        told = dict.fromkeys(name for run in runs for name in run.labels)
        by = ", ".join("their order, as seeds from 0" if n == RUN_NUMBER else repr(n) for n in told)
        notes.append(f"Found {len(runs)} runs, told apart by {by}.")
    return runs, list(dict.fromkeys(notes))
