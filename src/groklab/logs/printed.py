"""Gathers the lines that a training loop printed into a table with a row per step."""

import re
from collections.abc import Iterator

import pandas as pd

from groklab.logs.names import COUNTER, parse_name
from groklab.logs.numbers import to_numbers
from groklab.logs.printed_lines import is_axis, is_measure, pairs_in
from groklab.logs.settings import config_key, is_setting, names_a_run, names_a_setting

Row = dict[str, str]

_BANNER = re.compile(r"\s*[-=#*>]{2}")
_REMARK = re.compile(r"(?i)\b(at|best|by|after|from|final|reached)\b")
_COUNT = re.compile(r"(?i)(global.|train\w*.)?(step|epoch|iter|iteration|update)")


def _is_test(name: str) -> bool:
    return is_measure(name) and parse_name(name).split == "test"


def _shape(line: str) -> str:
    return re.sub(r"\d+", "0", "".join(line.split()))


def _lines(text: str) -> Iterator[tuple[Row, Row, bool]]:
    """Each line's axes, its values with the settings above its run, and whether it is a remark."""
    settings, latest, advancing = Row(), dict[str, float](), set[str]()
    heading, started = "", False
    for line in re.findall(r"(?m)^(?=.*[^\W\d_]).{1,5000}", text):
        values = pairs_in(line, heading)
        if not (measures := any(map(is_measure, values))):
            # What only follows a run, as a result does, must not label the next one.
            for name in values.keys() & settings.keys() if started else values:
                is_known = config_key(name) or names_a_run(name) or names_a_setting(name)
                if is_known or (_BANNER.match(line) and is_setting(name) and name != COUNTER):
                    settings[name] = values[name]
        # Among settings, "epochs: 500" is a budget and "log_step: 10" an interval.
        names = [n for n in values if (is_axis(n) if measures else _COUNT.fullmatch(n))]
        axes = {n.lower(): v for n in names if re.fullmatch(r"[\d,.]+", v := values.pop(n))}
        if not (values or axes):
            heading = parse_name(line).split or "" if len(line.split()) < 4 else ""
        elif heading and axes.keys() - {COUNTER}:
            heading, values = "", {n: v for n, v in pairs_in(line).items() if n not in names}
        if main := next((name for name in axes if name != COUNTER), None):
            if (step := float(axes[main].replace(",", ""))) >= latest.get(main, 0):
                advancing.add(_shape(line))
            elif step and _shape(line) not in advancing and _REMARK.search(line):
                continue  # "Grokked at step 900" looks back
            latest[main] = step
        if measures or axes:
            started |= measures
            yield axes, settings | values, bool(_REMARK.search(line))


def _rows(text: str) -> Iterator[Row]:
    """A line that names no step belongs to the step before it, unless it repeats a value."""
    at, row = Row(), Row()
    for axes, values, is_remark in _lines(text):
        counts_batches = axes.keys() == {COUNTER} and bool(at.keys() - {COUNTER})
        is_closed = counts_batches and any(map(_is_test, row)) and not any(map(_is_test, values))
        updates = COUNTER in axes and not is_closed  # a progress bar is drawn many times
        axes = {} if counts_batches else axes
        repeats = not updates and any(map(is_measure, values.keys() & row))
        if repeats and is_remark and axes and axes.items() <= at.items():
            continue
        if (axes and axes != at) or repeats:
            yield at | row
            epoch = {n: v for n, v in at.items() if axes and parse_name(n).metric == "epoch"}
            at, row = epoch | axes, {}
        row |= values
    yield at | row


def read_printed(text: str, notes: list[str]) -> pd.DataFrame:
    *earlier, last = text[-20_000:].split("\n")
    if (cut := _shape(last)) and any(s != cut and s.startswith(cut) for s in map(_shape, earlier)):
        notes.append(f"Skipped the last line, which is cut short: {last[:60]!r}.")
        text = text.removesuffix(last)
    frame = pd.DataFrame(filter(None, _rows(text)))
    axes = list(filter(is_axis, frame.columns))
    present = frame[list(filter(is_measure, frame.columns)) or frame.columns.drop(axes)].notna()
    if not (axes and present.any(axis=None)):
        return frame
    leads = frame[axes][:1].isna().all(axis=None) and present[:2].nunique().max() == 1
    if leads and not present.iloc[-1].any():
        frame[axes] = frame[axes].shift(-1)  # each step is printed after its values
    counts = frame[axes].apply(to_numbers, counts=True)
    tests = present[list(filter(_is_test, present.columns)) or present.columns].any(axis=1)
    covering = [name for name in axes if counts[name][tests].notna().mean() > 0.6]
    main = min(covering or axes, key=lambda n: (n == COUNTER, parse_name(n).metric == "step"))
    moves = counts[main].dropna().diff()
    closing = present.columns[present.sum() <= min((moves < 0).sum() + 1, tests.sum() / 3)]
    # A batch's number starts again while its epoch goes on.
    restarts = (counts.ffill().diff() <= 0)[counts[main].diff() > 0].mean() > 0.5
    kept = axes if parse_name(main).split else covering  # a split may count its own steps
    inner = [n for n in axes if n != main and (n == COUNTER or n not in kept or restarts[n])]
    frame = frame.drop(columns=[*closing, *inner])
    return frame.groupby(counts[main].diff().ne(0).cumsum()).last() if inner else frame
