"""Reads a user's task table: a CSV with a column per argument, and one for the target."""

import csv
import hashlib
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from groklab.errors import InputError
from groklab.files import read_text
from groklab.parsing.delimited import Line, find_dialect, split_lines

MAX_BYTES = 100_000_000
MAX_ROWS = 4_000_000
TARGET_NAMES = ("target", "label", "result", "answer", "output", "class", "y")

MISSING_MARKS = ("nan", "na", "n/a", "null", "none", "#n/a", "#div/0!", "#value!", "#ref!")

_NUMBER = re.compile(r"[+-]?\d{1,30}([.,]\d{0,30})?([eE][+-]?\d{1,3})?")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableFile:
    """A table by its content: symbols numbered in ascending order, and rows sorted."""

    sha256: str
    rows: NDArray[np.int32] = field(compare=False, repr=False)  # arguments, then the target

    def __str__(self) -> str:
        return f"sha256:{self.sha256}"

    def to_csv(self) -> str:
        return "".join(",".join(map(str, row)) + "\n" for row in self.rows.tolist())


# Stored configs name their tables by hash. This holds each one met so far, or where it is kept.
TABLES: dict[str, TableFile | Path] = {}


def _lines(text: str) -> list[Line]:
    """The table's lines from its header on."""
    separator, width = find_dialect(text)
    lines = list(split_lines(text, separator))
    titles = next((i for i, (_, cells) in enumerate(lines) if len(cells) == width), len(lines))
    if len(lines) - titles < 3:
        raise InputError("it needs at least two rows, each with its arguments and then its target")
    return lines[titles:]


def _symbol(cell: str) -> Decimal | str:
    """2, 2.0, "2,0" and 2e0 are one symbol."""
    return Decimal(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else cell


def _numbering(cells: Iterable[str]) -> dict[str, int]:
    symbols = {cell: _symbol(cell) for cell in set(cells)}
    ordered = sorted(set(symbols.values()), key=lambda symbol: (isinstance(symbol, str), symbol))
    numbers = {symbol: number for number, symbol in enumerate(ordered)}
    return {cell: numbers[symbol] for cell, symbol in symbols.items()}


def _columns(lines: list[Line]) -> tuple[list[Line], list[int]]:
    """The lines that hold data, and the columns to read with the target last."""
    (_, first), rest = lines[0], lines[1:]
    symbols = set(chain.from_iterable(cells for _, cells in rest))
    names = [cell.lower() for cell in first]
    new = [cell not in symbols and isinstance(_symbol(cell), str) for cell in first]
    targets = [i for i, name in enumerate(names) if name in TARGET_NAMES and new[i]]
    if not (all(new) or targets):
        if any(new):
            raise InputError(
                f"line {lines[0][0]} could be a header or a row. Name the target's column 'target'"
            )
        return lines, list(range(len(first)))
    # In "x,y,z" the y is an argument, so a short name marks a target only in a table without an x.
    targets = [i for i in targets if names[i] != "y" or "x" not in names]
    target = min(targets, key=lambda i: TARGET_NAMES.index(names[i]), default=len(first) - 1)
    index_names = ("", "index", "id", "unnamed: 0")
    arguments = [i for i, name in enumerate(names) if i != target and name not in index_names]
    if not arguments:
        raise InputError("it has no column of arguments")
    if arguments[0] < target < arguments[-1]:
        raise InputError(
            f"the column {first[arguments[-1]]!r} follows the target. "
            "If it is an argument, move it before the target. Otherwise remove it"
        )
    return rest, [*arguments, target]


def _check_strays(lines: list[Line], columns: list[int]) -> None:
    """Any text can be a symbol, so a typo or a missing value shows only by standing alone."""
    lines_with = Counter(cell for _, cells in lines for cell in {cells[i] for i in columns})
    for column in columns:
        own = Counter(cells[column] for _, cells in lines)
        words = [cell for cell in own if isinstance(_symbol(cell), str)]
        numeric = 2 * sum(own[word] for word in words) < len(lines)
        strays = {
            w for w in words if lines_with[w] == 1 or (numeric and w.lower() in MISSING_MARKS)
        }
        if not strays or (not numeric and 2 * len(strays) > len(own)):
            continue
        number, cell = next((n, cells[column]) for n, cells in lines if cells[column] in strays)
        if numeric:
            raise InputError(f"line {number} has {cell!r} in a column of numbers")
        log.warning("Only line %d of the table has %r. It is a symbol of its own.", number, cell)


def _parse(text: str) -> TableFile:
    all_lines = _lines(text)
    width = len(all_lines[0][1])
    lines, columns = _columns(all_lines)
    for number, cells in lines:
        if len(cells) != width or not all(cells[i] for i in columns):
            raise InputError(f"line {number} does not have a value in each of its {width} columns")
    _check_strays(lines, columns)
    return _numbered(lines, columns, "line")


def table_from_rows(rows: Iterable[Iterable[object]]) -> TableFile:
    """Each row holds arguments and then the target, as numbers or other symbols."""
    try:
        lines = [(n, list(map(str, row))) for n, row in enumerate(islice(rows, MAX_ROWS + 1))]
    except TypeError as error:
        raise InputError(
            f"it must give rows, each a tuple of arguments and target: {error}"
        ) from error
    widths = {len(cells) for _, cells in lines}
    if len(widths) != 1 or min(widths) < 2:
        raise InputError("its rows must have one length: the arguments, and then the target")
    return _numbered(lines, list(range(min(widths))), "row")


def _numbered(lines: list[Line], columns: list[int], unit: str) -> TableFile:
    *arguments, target = columns
    tokens = _numbering(cells[i] for _, cells in lines for i in arguments)
    classes = _numbering(cells[target] for _, cells in lines)
    numbered = [[*(tokens[row[i]] for i in arguments), classes[row[target]]] for _, row in lines]
    rows, first_seen = np.unique(np.array(numbered, "<i4"), axis=0, return_index=True)
    clashes = np.flatnonzero((rows[1:, :-1] == rows[:-1, :-1]).all(axis=1))
    if len(clashes):
        pairs = (sorted(lines[i] for i in first_seen[at : at + 2]) for at in clashes[:5])
        named = (
            " and ".join(f"{unit} {n} ({', '.join(cells)})" for n, cells in pair) for pair in pairs
        )
        raise InputError(f"the same arguments have different targets on {'; '.join(named)}")
    return TableFile(hashlib.sha256(f"{rows.shape}".encode() + rows.tobytes()).hexdigest(), rows)


@lru_cache(maxsize=16)
def _read(path: Path, version: tuple[int, int, int] | None) -> TableFile:
    text = read_text(path, MAX_BYTES)
    try:
        return _parse(unicodedata.normalize("NFC", text))
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}.") from None


def read_table(path: Path) -> TableFile:
    """Every config of a sweep asks for the table, so it is parsed once per version of the file."""
    status = path.stat() if path.exists() else None
    table = _read(path, status and (status.st_ino, status.st_mtime_ns, status.st_size))
    TABLES[str(table)] = table
    return table


def find_table(name: str | Path) -> TableFile:
    """By its path, or by the hash that a stored config gives."""
    found = TABLES.get(str(name), Path(name).expanduser())
    return read_table(found) if isinstance(found, Path) else found
