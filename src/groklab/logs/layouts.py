"""Brings any layout to one: a column per quantity, with gaps, and a table per run."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import product

import numpy as np
import pandas as pd

from groklab.logs.names import AXES, KINDS, SPLITS, UNNAMED_AXIS, judged_by, parse_name, spelled
from groklab.logs.numbers import as_text, to_numbers
from groklab.logs.settings import Labels

MAX_LABELS = 5000
FEW_LABELS = 16
VALUE_NAMES = ("value", "values", "val", "score", "scalar", "y", "metric value", "simple value")

LabelledTable = tuple[Labels, pd.DataFrame]


def is_row_number(column: pd.Series) -> bool:
    """Whether it counts the rows from 0 or 1, as the index that pandas saves."""
    cells = as_text(column.iloc[:MAX_LABELS]).tolist()
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def _labels_in(column: pd.Series) -> list[str]:
    if pd.api.types.is_numeric_dtype(column) or column.iloc[:MAX_LABELS].nunique() > MAX_LABELS / 2:
        return []
    values = list(found) if len(found := column.dropna().unique()) < MAX_LABELS else []
    return [value for value in values if isinstance(value, str) and value.strip()]


def _quantity_columns(labels: dict[str, list[str]], wanted: Collection[str] = ()) -> list[str]:
    """The first whose labels name accuracies or what a flag asks for, or else a test loss."""
    named = {column: set(map(parse_name, own)) for column, own in labels.items()}
    asked = [c for c, own in labels.items() if any(spelled(label) in wanted for label in own)]
    accuracies = [c for c in labels if c in asked or any(n.metric == "acc" for n in named[c])]
    losses = [c for c in labels if any(n.metric == "loss" and n.split for n in named[c])]
    return (accuracies or losses)[:1]


def _turned_upright(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """A row per quantity and a column per point becomes a row per value."""
    numbered = [name for name in frame.columns if re.fullmatch(r"\d+([.,]0*)?", name.strip())]
    if len(numbered) < max(3, frame.shape[1] / 2):
        return frame
    corner = [name for name in frame.columns if parse_name(name).metric in AXES]
    frame = frame.rename(columns=dict.fromkeys(corner[:1], "quantity"))
    side = frame.drop(columns=numbered)
    labels = {n: _labels_in(side[n]) for n in side.columns if not is_row_number(side[n])}
    axis = corner[0] if corner else UNNAMED_AXIS
    notes.append("Read each row as a curve, with a column per point.")
    long = frame.melt(list(labels), numbered, axis)
    if corner or not (names := _quantity_columns(labels)) or frame.duplicated(list(labels)).any():
        return long
    has_axis = any(parse_name(name).metric in AXES for name in labels[names[0]])
    if not has_axis and numbered[:3] != ["0", "1", "2"]:
        return long
    # The header only numbers the columns, so one of the rows may be the axis.
    keys = [name for name in long.columns if name not in (*names, "value")]
    wide = long.pivot(index=keys, columns=names[0], values="value").reset_index()
    return wide.iloc[to_numbers(wide[axis]).argsort(kind="stable")].reset_index(drop=True)


def widened(frame: pd.DataFrame, flagged: Iterable[str], notes: list[str]) -> pd.DataFrame:
    """Gives each label of a quantity or split its own column. Those that are `flagged` are kept."""
    frame = _turned_upright(frame.rename(columns=str).reset_index(drop=True), notes)
    wanted, columns = set(map(spelled, flagged)), frame.columns
    labels = {name: _labels_in(frame[name]) for name in columns if not parse_name(name).metric}
    splits = {name: {SPLITS.get(spelled(label)) for label in own} for name, own in labels.items()}
    keys = [name for name in splits if {"train", "test"} <= splits[name]][:1]
    values = [name for name in columns if spelled(name) in VALUE_NAMES][:1]
    values = values or [name for name in columns if spelled(name) in SPLITS]
    if values and (quantities := _quantity_columns(labels, wanted)):
        keys = list(dict.fromkeys(keys + quantities))
    elif keys:
        asked = [n for n in columns if any(flag.endswith(f" {spelled(n)}") for flag in wanted)]
        values = [name for name in columns if parse_name(name).is_measure or name in asked]
    else:
        return frame
    notes.append(f"Read the quantity of each row from {' and '.join(map(repr, keys))}.")
    first, *second = (as_text(frame[key]) for key in keys)
    codes, distinct = pd.factorize((first + "/" + second[0]).str.strip("/") if second else first)
    spread = {}
    for (code, label), value in product(enumerate(distinct), values):
        name = label if spelled(value) in VALUE_NAMES else f"{label}/{value}"
        if len(distinct) <= FEW_LABELS or parse_name(name).metric or spelled(name) in wanted:
            spread[name] = frame[value].where(codes == code)
    return frame.drop(columns=[*keys, *values]).assign(**spread)


def on_one_axis(frame: pd.DataFrame) -> pd.DataFrame:
    """Where the test columns bring their own steps, they get rows of their own."""
    parsed = {name: parse_name(name) for name in frame.columns}
    for metric in AXES:
        axes = {p.split: n for n, p in parsed.items() if p.metric == metric and not p.rest}
        ours, theirs = axes.get("train") or axes.get(None), axes.get("test")
        if not (ours and theirs) or frame[ours].equals(frame[theirs]):
            continue
        ends = [np.nanmax(to_numbers(frame[n], counts=True), initial=0) for n in (ours, theirs)]
        if max(ends) <= 2 * min(ends):  # or else one of them counts something else
            if frame[[ours, theirs]].notna().sum(axis=1).max() < 2:  # rows keep their order
                return frame.drop(columns=theirs).fillna({ours: frame[theirs]})
            test = [name for name in parsed if parsed[name].split == "test"]
            labels = [name for name in parsed if not parsed[name].metric and name not in test]
            parts = {ours: frame.drop(columns=test), theirs: frame[test + labels]}
            renamed = (part.rename(columns={axis: metric}) for axis, part in parts.items())
            return pd.concat(renamed, ignore_index=True)
    return frame


def _label_and_name(name: str) -> tuple[str, str]:
    """A column's run and its quantity, as in "seed1/val_acc" or W&B's "run-7 - val_acc"."""
    label, dash, quantity = name.rpartition(" - ")
    if dash and parse_name(quantity).metric and spelled(label) not in SPLITS:
        return label, quantity
    own = [word for word in parse_name(name).rest if word not in KINDS]
    if parse_name(name).metric is None or parse_name(name).derived or not own:
        return "", name
    return " ".join(own), "_".join(word for word in spelled(name).split() if word not in own)


def by_column_label(frame: pd.DataFrame, flagged: Iterable[str]) -> list[LabelledTable]:
    """Several runs side by side, each with its label in its columns' names."""
    if "_step" not in frame and any(" - " in n and _label_and_name(n)[0] for n in frame.columns):
        frame = frame.rename(columns={"Step": "_step"})  # as W&B calls it outside its charts
    groups, splits = defaultdict[str, dict[str, str]](dict), defaultdict[str, set[str | None]](set)
    metric = judged_by(frame.columns)
    for name in frame.columns:
        label, quantity = _label_and_name(name)
        groups[label][name] = quantity
        if (parsed := parse_name(quantity)).metric == metric and not parsed.derived:
            splits[label].add(parsed.split)
    runs = [label for label in splits if "test" in splits[label]]
    is_picked = any(name in frame and _label_and_name(name)[0] for name in flagged)
    if is_picked or not runs or splits.get("") or any(splits[r] != splits[runs[0]] for r in runs):
        return [({}, frame)]  # one run, which may have several test sets
    tables = []
    for label in runs:
        shared = {name: q for name, q in groups[""].items() if q not in groups[label].values()}
        table = frame[[*shared, *groups[label]]].rename(columns=groups[label])
        seed = re.fullmatch(r"seed ?(\d+)", spelled(label))
        labels = {"seed": int(seed[1])} if seed else {"run": label}
        tables.append((labels if len(runs) > 1 else {}, table))
    return tables
