"""CSV and TSV logs. Every cell stays text until its column is chosen."""

import csv
import re
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from groklab.errors import InputError
from groklab.logs.headers import distinct_names, find_header, is_number
from groklab.logs.numbers import GAPS
from groklab.parsing.delimited import SAMPLE_LINES, Line, find_dialect, split_lines

SAMPLE_CHARACTERS = 4_000_000
TAIL_LINES = 10
NOT_TEXT = (*GAPS, "inf")

_SPACED = re.compile(r"\s*[^\s,;|]+( +[^\s,;|]+)+\s*")
_HEADER_MARK = re.compile(r"\A(?P<comments>(?:#.*\n)*)#")
_ENDING = re.compile(r'(?i)(e[+-]\d\d|%)"?\s*$')


def _spaces_as_tabs(text: str) -> str:
    """For columns that only spaces separate, as numpy.savetxt writes them."""
    lines = [line for line in text[:SAMPLE_CHARACTERS].split("\n")[:SAMPLE_LINES] if line.strip()]
    if 2 * sum(bool(_SPACED.fullmatch(line)) for line in lines) <= len(lines):
        return text
    text = _HEADER_MARK.sub(r"\g<comments>", text)
    return "\n".join("\t".join(line.split()) for line in text.split("\n"))


def _without_cut_line(text: str, separator: str, width: int, notes: list[str]) -> str:
    *earlier, last = text[-SAMPLE_CHARACTERS:].split("\n")[-1 - TAIL_LINES :]
    if not last.strip():
        return text
    cells = next(csv.reader([last], delimiter=separator))
    ends_badly = cells[-1].rstrip().lower().endswith(("e", "e-", "e+")) and is_number(cells[-1])
    # Without its exponent or its sign, 9.9e-01 or 0.8% would be read in another unit.
    endings = [_ENDING.search(line) for line in earlier if is_number(line.split(separator)[-1])]
    lost_ending = len(endings) > 1 and all(endings) and cells[-1] and not _ENDING.search(last)
    if len(cells) < width or last.count('"') % 2 or ends_badly or lost_ending:
        notes.append("Skipped the last line, which is cut short.")
        return text.removesuffix(last)
    return text


def _without_footer(text: str, separator: str, rows: list[Line], notes: list[str]) -> str:
    """Closing lines that are one text, or start with text where the rows start with a number."""
    numbered = all(is_number(cells[0]) for _, cells in rows[:-TAIL_LINES] or rows[:1])
    end, starts = len(text), set()
    for line in reversed(text[-SAMPLE_CHARACTERS:].split("\n")[-TAIL_LINES:]):
        if line.strip(f" {separator}"):
            first, *others = next(csv.reader([line], delimiter=separator))
            is_text = not (
                is_number(first) or first.strip().lower() in NOT_TEXT or line.count('"') % 2
            )
            if not is_text or (any(others) and not numbered) or not rows:
                break
            if first in starts:  # a run's label
                return text
            starts.add(first)
        end -= len(line) + 1
    if not starts or end <= 0:
        return text
    notes.append(f"Skipped the footer, from {text[end:].strip()[:60]!r}.")
    return text[: end + 1]


def read_delimited(text: str, notes: list[str]) -> pd.DataFrame:
    text = _spaces_as_tabs(text)
    sample = text[:SAMPLE_CHARACTERS]
    csv.field_size_limit(SAMPLE_CHARACTERS)
    separator = find_dialect(sample).separator
    lines = list(islice(split_lines(sample, separator), SAMPLE_LINES))
    header_line, header = find_header(lines)
    raw_header = next(csv.reader([sample.split("\n")[header_line - 1]], delimiter=separator))
    names = distinct_names(header + [""] * (len(raw_header) - len(header)))
    rows = [line for line in lines if line[0] > header_line]
    text = _without_footer(text, separator, rows, notes)
    text = _without_cut_line(text, separator, len(header), notes)

    ragged: list[pyarrow.csv.InvalidRow] = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" {separator}") and not row.text.lstrip().startswith("#"):
            ragged.append(row)
        return "skip"

    def parse(names: list[str]) -> pa.Table:
        ragged.clear()
        return pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(
                column_names=names, skip_rows=header_line, use_threads=False, block_size=1 << 24
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )

    table = parse(names)
    if not len(table) and ragged and all(row.text.endswith(separator) for row in ragged):
        table = parse([*names, f"Unnamed: {len(names)}"])  # only the rows end in a separator
    if ragged and text.rstrip().endswith(ragged[-1].text.rstrip()):
        notes.append(
            f"Skipped the last line, which is not a whole row: {ragged.pop().text[:60]!r}."
        )
    if ragged:
        raise InputError(
            f"the line {ragged[0].text[:60]!r} has {ragged[0].actual_columns} cells, "
            f"and the header has {len(names)}"
        )
    frame: pd.DataFrame = table.to_pandas(types_mapper=pd.ArrowDtype)
    repeats_header = frame[names[len(header) - 1]].str.strip() == header[-1]  # an appended log
    is_numbered = header[-1][:1].isdigit()
    return frame if is_numbered else frame[~repeats_header.to_numpy(bool)]
