"""From a file of any supported kind to a table of its raw columns."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from groklab.errors import InputError
from groklab.logs.folders import read_events, read_mlflow
from groklab.logs.headers import is_number
from groklab.logs.names import RUN_LABEL, parse_name, spelled
from groklab.logs.nested import flat_frame, stacked_runs, tree_frame
from groklab.logs.printed import read_printed
from groklab.logs.text_tables import read_delimited

MAX_BYTES = 500_000_000
CHUNK_RECORDS = 50_000
SAMPLE_CHARACTERS = 100_000

_DAMAGE = (pa.ArrowException, BadZipFile, zlib.error, csv.Error, ValueError, OSError, EOFError)
_NUMBERS = re.compile(r"(?m)(?:^|\t)[\d.].*\t[\d.].*$")  # a line with several
_METRIC = re.compile(r"(?!.*/(\.|artifacts/|params/|tags/))(.*/)?metrics/")  # in MLflow's store


def _check_size(size: int, when: str = " once unpacked") -> None:
    if size > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES:,} bytes for a log{when}")


def _table_or_printed(text: str, notes: list[str]) -> pd.DataFrame:
    """Output may hold a table and printed values. The one with more rows is the curve."""
    sample, is_table = text[:SAMPLE_CHARACTERS], False
    with suppress(ValueError):
        table = read_delimited(sample, [])
        numeric = [name for name in table.columns if any(map(is_number, table[name][:50]))]
        known = [n for n in numeric if n.isdigit() or (parse_name(n).metric and "=" not in n)]
        is_table = len(known) > 1 or "value" in map(spelled, numeric)
        is_table = is_table and len(table) >= len(read_printed(sample, []))
    if is_table or len(printed := read_printed(text, own := list[str]())) < 2:
        return read_delimited(text, notes)
    notes += own
    return printed


def _notebook(text: str, notes: list[str]) -> pd.DataFrame:
    """What its cells printed, and the tables that they showed."""
    shown = ""
    try:
        for output in (o for cell in json.loads(text)["cells"] for o in cell.get("outputs", ())):
            data = output.get("data", {})
            page = "".join(data.get("text/html", "")).replace("\n", "")
            tables = "".join(re.findall("<table.*?</table>", page)).replace("</tr>", "</tr>\n")
            plain = re.sub(r"<[^>]*> *", "", re.sub(r"</t[dh]>", "|", tables))
            shown += "".join(output.get("text", plain or [*data.get("text/plain", ""), "\n"]))
    except (KeyError, TypeError, AttributeError):
        raise InputError("it is not a notebook of format 4") from None
    if not shown.strip():
        raise InputError("its cells have no output. Run the notebook, and save it")
    return _table_or_printed(shown.replace("\r", "\n"), notes)


def _json_lines(text: str, notes: list[str]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(io.BytesIO(text.encode()), 1):
        try:
            yield {**json.loads(line)} if line.strip() else {}
        except (json.JSONDecodeError, TypeError):
            if number <= text.rstrip().count("\n"):
                raise InputError(f"line {number} is not a JSON object") from None
            notes.append(f"Skipped line {number}, the last, which is cut short.")


def _json(text: str, notes: list[str]) -> pd.DataFrame:
    if not re.match(r"\s*\{.*[^\s,\[:] *\n\s*\{", text):
        return tree_frame(json.loads(text))
    records = _json_lines(text, notes)
    chunks = iter(lambda: list(islice(records, CHUNK_RECORDS)), [])
    return pd.concat(map(tree_frame, chunks), ignore_index=True)


def _parquet(path: Path, notes: list[str]) -> pd.DataFrame:
    file = pyarrow.parquet.ParquetFile(path)
    _check_size(8 * file.metadata.num_rows * file.metadata.num_columns)
    return flat_frame(file.read().flatten().to_pandas())


def _npz(path: Path, notes: list[str]) -> pd.DataFrame:
    arrays: dict[str, Any] = {}
    with np.load(path, allow_pickle=False) as file:
        for name in file.files:
            try:
                array = file[name]
            except ValueError:
                notes.append(f"Skipped {name}, which only pickle could read.")
                continue
            fields = {field: array[field] for field in array.dtype.names or ()}
            arrays |= fields or {name: array if array.ndim else array.item()}
    return tree_frame(arrays)


def _workbook(path: Path, notes: list[str]) -> pd.DataFrame:
    """Each sheet with a curve is a run, or a split."""
    with pd.ExcelFile(path, engine="openpyxl") as file:
        _check_size(sum(8 * (s.max_row or 0) * (s.max_column or 0) for s in file.book.worksheets))
        sheets = pd.read_excel(file, sheet_name=None, header=None, dtype=object)
    texts = {n: s.to_csv(sep="\t", header=False, index=False) for n, s in sheets.items() if len(s)}
    measured = [name for name, text in texts.items() if re.search("(?i)acc|loss|mse", text[:9999])]
    curves = [name for name in measured if len(_NUMBERS.findall(texts[name])) > 1] or [*texts][:1]
    if others := [repr(name) for name in texts if name not in curves]:
        notes.append(f"Skipped the sheets with no curve: {', '.join(others)}.")
    return stacked_runs({n: (_table_or_printed(texts[n], notes), None) for n in curves}, RUN_LABEL)


def _folder(path: Path, notes: list[str]) -> pd.DataFrame:
    found = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
    events = [file for file in found if "tfevents" in file.name]
    top = path.resolve().name
    metrics = [f for f in found if _METRIC.match(f"{top}/{f.relative_to(path).as_posix()}")]
    if not (events or metrics):
        raise InputError("it is a folder without TensorBoard or MLflow logs. Name the files in it")
    _check_size(sum(file.stat().st_size for file in events or metrics), "")
    if events:
        return read_events(events, path if path.is_dir() else path.parent, notes)
    return read_mlflow([file.resolve() for file in metrics], notes)


_READERS = {".parquet": _parquet, ".npz": _npz, ".xlsx": _workbook}
_TEXT_READERS = {".json": _json, ".jsonl": _json, ".ndjson": _json, ".ipynb": _notebook}


def read_frame(path: Path, notes: list[str]) -> pd.DataFrame:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if not path.exists():
        raise InputError("there is no such file")
    _check_size(path.stat().st_size, "")
    try:
        if suffix in (".npz", ".xlsx"):
            with ZipFile(path) as archive:
                _check_size(sum(member.file_size for member in archive.infolist()))
        if reader := _folder if path.is_dir() or "tfevents" in path.name else _READERS.get(suffix):
            return reader(path, notes)
        opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opener(path, "rt", encoding="utf-8-sig") as file:
            _check_size(len(text := file.read(MAX_BYTES + 1)))
        return _TEXT_READERS.get(suffix, _table_or_printed)(text, notes)
    except InputError:
        raise
    except UnicodeDecodeError:
        raise InputError(f"it is neither UTF-8 text nor one of {', '.join(_READERS)}") from None
    except (*_DAMAGE, RecursionError, SyntaxError, KeyError) as error:
        raise InputError(f"it cannot be read as {suffix or 'a log'}: {error}") from error
