"""A table of measurements: a column per input, and the target last."""

import csv
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from groklab.errors import InputError
from groklab.files import read_text
from groklab.parsing.delimited import find_dialect, split_lines
from groklab.tasks.dataset import Array
from groklab.tasks.table_file import INDEX_NAMES, MISSING_MARKS, named_like_targets

MAX_TEXT_BYTES = 200_000_000

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        return {"true": 1.0, "false": 0.0}.get(cell.lower())


def _column(name: str, cells: list[str], where: Callable[[int], str], is_target: bool) -> Array:
    """Numbers, or text in a target's column that has little else."""
    numbers = np.array([_number(cell) for cell in cells], float)
    unread = np.flatnonzero(~np.isfinite(numbers)).tolist()
    for row in unread:
        if cells[row].lower() in ("", *MISSING_MARKS):
            raise InputError(f"{where(row)} has no value in the column {name}.")
    if is_target and 2 * len(unread) > len(cells):
        return np.array(cells)
    if len(unread):
        found = f"{where(unread[0])} has {cells[unread[0]]!r} in the column {name}"
        raise InputError(f"{found}, where a finite number is needed.")
    with_comma = [cell for cell in cells if "," in cell]
    if 0 < len(with_comma) < len(cells) and all(map(_GROUPED.fullmatch, with_comma)):
        raise InputError(
            f"In the column {name}, {with_comma[0]!r} could have a decimal comma or a thousands "
            "separator. Save it with decimal points and no separators."
        )
    return numbers


def _used_columns(names: list[str]) -> list[int]:
    lowered = [name.strip().lower() for name in names]
    used = [i for i, name in enumerate(lowered) if name not in INDEX_NAMES]
    if len(used) < 2:
        raise InputError("It needs a column for each input, and then one for the target.")
    targets = named_like_targets(lowered)
    if targets and used[-1] not in targets:
        raise InputError(
            f"The last column, {names[used[-1]]}, is read as the target, but {names[targets[0]]} "
            "is named like one. Move the target to the end, or rename that column."
        )
    return used


def _arrays(columns: list[Array]) -> dict[str, Any]:
    return {"x_train": np.column_stack(columns[:-1]), "y_train": columns[-1]}


def csv_arrays(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_TEXT_BYTES)
    try:
        separator, width = find_dialect(text)
        lines = list(split_lines(text, separator))
    except csv.Error as error:
        raise InputError(f"It is not a table: {error}.") from None

    def is_numeric(cells: list[str]) -> bool:
        numbers = sum(_number(cell) is not None for cell in cells)
        gaps = sum(cell.lower() in ("", *MISSING_MARKS) for cell in cells)
        return numbers > 0 and 2 * (numbers + gaps) >= len(cells) > 1

    start = next((i for i, (_, cells) in enumerate(lines) if is_numeric(cells)), None)
    if start is None or len(lines) - start < 2:
        raise InputError("It needs at least two rows, each with numbers and then a target.")
    names = [str(number + 1) for number in range(width)]
    if lines[start][1] in ([str(n) for n in range(width)], ["", *map(str, range(width - 1))]):
        start += width > 2  # pandas numbers the columns that have no names
    if start and len(lines[start - 1][1]) == width:
        names = lines[start - 1][1]
    lines = lines[start:]
    for number, cells in lines:
        if len(cells) != width:
            raise InputError(f"Line {number} does not have a value in each of its {width} columns.")
    used = _used_columns(names)

    def where(row: int) -> str:
        return f"Line {lines[row][0]}"

    return _arrays(
        [_column(names[i], [cells[i] for _, cells in lines], where, i == used[-1]) for i in used]
    )


def parquet_arrays(path: Path) -> dict[str, Any]:
    import pandas as pd

    table = pd.read_parquet(path)
    used = _used_columns(list(map(str, table.columns)))
    columns = []
    for number in used:
        values = table.iloc[:, number]
        if values.isna().any():
            raise InputError(f"Row {values.isna().argmax()} has no value in {values.name}.")
        is_numeric = pd.api.types.is_numeric_dtype(values)
        if not is_numeric and number != used[-1]:
            raise InputError(f"The column {values.name} holds {values.dtype}, and not numbers.")
        columns.append(values.to_numpy(float) if is_numeric else np.array(values.tolist()))
    return _arrays(columns)
