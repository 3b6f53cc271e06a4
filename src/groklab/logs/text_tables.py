"""CSV and TSV logs. Every cell stays text until its column is chosen."""

import csv
import io
from collections import Counter
from itertools import islice

import pandas as pd
import pyarrow as pa
import pyarrow.csv

from groklab.config.delimited import SAMPLE_LINES, Line, find_dialect, split_lines
from groklab.errors import InputError
from groklab.logs.names import parse_name

SAMPLE_CHARACTERS = 4_000_000


def _header(lines: list[Line]) -> Line:
    """The last line above the numbers that names something. Those before it are titles."""

    def is_number(cell: str) -> bool:
        return cell.lstrip("-")[:1].isdigit()

    rows = [(number, cells) for number, cells in lines if len(cells) > 1]
    above = next((i for i, (_, c) in enumerate(rows) if 2 * sum(map(is_number, c)) >= len(c)), 0)
    named = [line for line in rows[: above + 1] if any(parse_name(c).metric for c in line[1])]
    if not rows:
        raise InputError("it has no table with a header and several columns")
    if above < len(rows) and named and named[0] is rows[above] and above:
        return rows[above - 1]  # metrics are named down the side, or as values
    return max(named or rows[:1], key=lambda line: sum(not is_number(c) for c in line[1] if c))


def _distinct(names: list[str]) -> list[str]:
    seen = Counter[str]()
    distinct = []
    for place, name in enumerate(names):
        seen[name] += 1
        distinct.append(name + " " * (seen[name] - 1) if name else f"Unnamed: {place}")
    return distinct


def read_delimited(text: str, notes: list[str]) -> pd.DataFrame:
    sample = text[:SAMPLE_CHARACTERS]
    csv.field_size_limit(SAMPLE_CHARACTERS)
    separator = find_dialect(sample).separator
    header_line, header = _header(list(islice(split_lines(sample, separator), SAMPLE_LINES)))
    raw_header = next(
        islice(csv.reader(io.StringIO(sample), delimiter=separator), header_line - 1, None)
    )
    names = _distinct(header + [""] * (len(raw_header) - len(header)))

    last = text[text.rfind("\n") + 1 :]
    if last.strip():
        cells = next(csv.reader([last], delimiter=separator))
        ends_badly = (
            cells[-1].rstrip().lower().endswith(("e", "e-", "e+")) and cells[-1][:1].isdigit()
        )
        if len(cells) < len(header) or last.count('"') % 2 or ends_badly:
            notes.append("Skipped the last line, which is cut short.")
            text = text.removesuffix(last)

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
