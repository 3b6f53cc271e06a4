"""Writes a table as data (CSV, JSON or Parquet), or for a paper (LaTeX or Markdown)."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from groklab.files import check_output_path, write_atomically
from groklab.runs.markup import latex_table, markdown_table
from groklab.runs.run import SHORT_ID
from groklab.runs.tables import TextTable, text_of

if TYPE_CHECKING:
    import pandas as pd


def _never_a_formula(value: Any) -> Any:
    """Spreadsheets run text that starts with one of these characters, unless a quote leads."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value


def _csv(table: pd.DataFrame) -> str:
    text = table.select_dtypes(exclude=["number", "bool"]).columns
    safe = table.assign(**{c: table[c].map(_never_a_formula) for c in text})
    return safe.rename(columns=_never_a_formula).to_csv(index=False)


def _json(table: pd.DataFrame) -> str:
    # DataFrame.to_json rounds to 15 decimal places, which wipes out small losses.
    return json.dumps(table.astype(object).where(table.notna(), None).to_dict("records"))


def _parquet(table: pd.DataFrame) -> bytes:
    # A column has one type, and keys such as train.batch_size hold a word or a number.
    mixed = [
        c
        for c in table.columns[table.dtypes == "object"]
        if table[c].dropna().map(type).nunique() > 1
    ]
    return table.astype(dict.fromkeys(mixed, "string")).to_parquet(index=False)


_WRITERS: dict[str, Callable[[pd.DataFrame], str | bytes]] = {
    ".csv": _csv,
    ".json": _json,
    ".parquet": _parquet,
}
_FOR_READING = {".tex": latex_table, ".md": markdown_table}
TABLE_SUFFIXES = (*_WRITERS, *_FOR_READING)


def as_text_table(table: pd.DataFrame) -> TextTable:
    rows = table.astype(object).where(table.notna(), None).to_dict("records")
    cells = [[v[:SHORT_ID] if k == "id" else text_of(v) for k, v in row.items()] for row in rows]
    return TextTable(list(table.columns), cells)


def export_table(
    build: Callable[[], pd.DataFrame], path: Path, shown: Callable[[], TextTable] | None = None
) -> None:
    """`shown` gives a shorter form for reading."""
    suffix = check_output_path(path, TABLE_SUFFIXES)
    if suffix in _WRITERS:
        return write_atomically(path, _WRITERS[suffix](build()))
    table = shown() if shown else as_text_table(build())
    return write_atomically(path, _FOR_READING[suffix](table) + "\n")
