"""Brings any layout to one: a column per quantity, with gaps, and a table per run."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from groklab.logs.names import KINDS, SPLITS, parse_name, words_of
from groklab.logs.nested import RUN_LABEL, UNNAMED_AXIS
from groklab.logs.numbers import as_text, to_numbers

MAX_LABELS = 5000
FEW_LABELS = 16
VALUE_NAMES = ("value", "values", "val", "score", "scalar", "y", "metric value", "simple value")

Labels = dict[str, Any]


def _spelled(name: str) -> str:
    return " ".join(words_of(name))


def is_row_number(column: pd.Series) -> bool:
    """Whether it counts the rows from 0 or 1, as the index that pandas saves."""
    cells = column[:MAX_LABELS].astype(str).str.strip().tolist()
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def _turned_upright(frame: pd.DataFrame, notes: list[str]) -> pd.DataFrame:
    """A row per quantity and a column per point becomes a row per value."""
    numbered = [name for name in frame.columns if re.fullmatch(r"\d+([.,]0*)?", name.strip())]
    if len(numbered) < max(3, frame.shape[1] / 2):
        return frame
    labels = [name for name in frame.columns if name not in numbered]
    corner = [name for name in labels if parse_name(name).metric in ("step", "epoch")]
    frame = frame.rename(columns=dict.fromkeys(corner[:1], "quantity"))
    labels = [
        name for name in frame.columns if name not in numbered and not is_row_number(frame[name])
    ]
    axis = corner[0] if corner else UNNAMED_AXIS
    notes.append("Read each row as a curve, with a column per point.")
    long = frame.melt(labels, numbered, axis)
    side = next((name for name in labels if _names_quantities(frame[name])), None)
    if corner or side is None or frame.duplicated(labels).any():
        return long
    has_axis = any(parse_name(name).metric in ("step", "epoch") for name in _labels_in(frame[side]))
    if not has_axis and numbered[:3] != ["0", "1", "2"]:
        return long
    # The header only numbers the columns, so one of the rows may be the axis.
    keys = [name for name in long if name not in (side, "value")]
    wide = long.pivot(index=keys, columns=side, values="value").reset_index()
    return wide.iloc[to_numbers(wide[axis]).argsort(kind="stable")].reset_index(drop=True)


def _labels_in(column: pd.Series) -> list[str]:
    if pd.api.types.is_numeric_dtype(column) or column[:MAX_LABELS].nunique() > MAX_LABELS / 2:
        return []
    values = column.dropna().unique()
    return (
        [v for v in values if isinstance(v, str) and v.strip()] if len(values) < MAX_LABELS else []
    )


def _names_quantities(column: pd.Series) -> bool:
    return any(parse_name(label).metric == "acc" for label in _labels_in(column))


def _names_splits(column: pd.Series) -> bool:
    splits = {SPLITS.get(_spelled(label)) for label in _labels_in(column)}
    return {"train", "test"} <= splits


def _spread(
    frame: pd.DataFrame, keys: list[str], values: list[str], wanted: Collection[str]
) -> pd.DataFrame:
    """Gives each label in the `keys` columns its own columns of `values`. Rows stay as they are."""
    parts = [as_text(frame[key].astype("string")).fillna("").str.strip() for key in keys]
    labels = parts[0] if len(parts) == 1 else (parts[0] + "/" + parts[1]).str.strip("/")
    codes, distinct = pd.factorize(labels)
    spread = {}
    for code, label in enumerate(distinct):
        for value in values:
            name = label if _spelled(value) in VALUE_NAMES else f"{label}/{value}"
            if len(distinct) <= FEW_LABELS or parse_name(name).metric or _spelled(name) in wanted:
                spread[name] = frame[value].where(codes == code)
    return frame.drop(columns=[*keys, *values]).assign(**spread)


def widened(frame: pd.DataFrame, flagged: Collection[str], notes: list[str]) -> pd.DataFrame:
    """`flagged` holds the names that the user gave, which are kept however odd they look."""
    frame = _turned_upright(frame.rename(columns=str).reset_index(drop=True), notes)
    wanted = set(map(_spelled, flagged))
    text = [name for name in frame.columns if parse_name(name).metric is None]
    splits = [name for name in text if _names_splits(frame[name])][:1]
    values = [name for name in frame.columns if _spelled(name) in VALUE_NAMES][:1]
    quantities = [
        name
        for name in text
        if _names_quantities(frame[name]) or wanted & set(map(_spelled, _labels_in(frame[name])))
    ][:1]
    if quantities and not values:
        values = [
            name for name in frame.columns if _spelled(name) in SPLITS
        ]  # columns "train" and "test"
    if quantities and values:
        keys = list(dict.fromkeys([*splits, *quantities]))
    elif splits:
        keys = splits
        values = [
            name
            for name in frame.columns
            if parse_name(name).metric in ("acc", "loss")
            or any(flag.endswith(f" {_spelled(name)}") for flag in wanted)
        ]
    else:
        return frame
    notes.append(f"Read the quantity of each row from {' and '.join(map(repr, keys))}.")
    return _spread(frame, keys, values, wanted)


def on_one_axis(frame: pd.DataFrame) -> pd.DataFrame:
    """Where the test columns bring their own steps, they get rows of their own."""
    parsed = {name: parse_name(name) for name in frame.columns}
    for metric in ("step", "epoch"):
        axes = {p.split: n for n, p in parsed.items() if p.metric == metric and not p.rest}
        ours, theirs = axes.get("train") or axes.get(None), axes.get("test")
        if not (ours and theirs) or frame[ours].equals(frame[theirs]):
            continue
        ends = [
            np.nanmax(to_numbers(frame[name], counts=True), initial=0) for name in (ours, theirs)
        ]
        if max(ends) <= 2 * min(ends):  # or else one of them counts something else
            test = [name for name in parsed if parsed[name].split == "test"]
            labels = [name for name in parsed if not parsed[name].metric and name not in test]
            parts = {ours: frame.drop(columns=test), theirs: frame[test + labels]}
            renamed = (part.rename(columns={axis: metric}) for axis, part in parts.items())
            return pd.concat(renamed, ignore_index=True)
    return frame


def _label_and_name(name: str) -> tuple[str, str]:
    """A column's run and its quantity, as in "seed1/val_acc" or W&B's "run-7 - val_acc"."""
    label, dash, quantity = name.rpartition(" - ")
    if dash and parse_name(quantity).metric and _spelled(label) not in SPLITS:
        return label, quantity
    parsed = parse_name(name)
    own = [word for word in parsed.rest if word not in KINDS]
    if parsed.metric is None or parsed.derived or not own:
        return "", name
    return " ".join(own), "_".join(word for word in words_of(name) if word not in own)


def by_column_label(
    frame: pd.DataFrame, flagged: Collection[str]
) -> list[tuple[Labels, pd.DataFrame]]:
    """Several runs side by side, each with its label in its columns' names."""
    if any(name in frame and _label_and_name(name)[0] for name in flagged):
        return [({}, frame)]  # the user picked one run's columns
    groups: dict[str, dict[str, str]] = defaultdict(dict)
    for name in frame.columns:
        label, quantity = _label_and_name(name)
        groups[label][name] = quantity

    def is_a_run(columns: dict[str, str]) -> bool:
        names = [parse_name(quantity) for quantity in columns.values()]
        return any(n.metric == "acc" and n.split == "test" and not n.derived for n in names)

    shared = groups.pop("", {})
    runs = {label: columns for label, columns in groups.items() if is_a_run(columns)}
    if is_a_run(shared) or not runs:
        return [({}, frame)]
    splits = [
        {parse_name(q).split for q in c.values() if parse_name(q).metric == "acc"}
        for c in runs.values()
    ]
    shares_training = any(parse_name(q).metric == "acc" for q in shared.values())
    if shares_training or any(found != splits[0] for found in splits):
        return [({}, frame)]  # one run with several test sets
    tables = []
    for label, columns in runs.items():
        own = {name: q for name, q in shared.items() if q not in columns.values()} | columns
        seed = re.fullmatch(r"seed ?(\d+)", _spelled(label))
        labels = {"seed": int(seed[1])} if seed else {RUN_LABEL: label}
        tables.append((labels if len(runs) > 1 else {}, frame[list(own)].rename(columns=own)))
    return tables
