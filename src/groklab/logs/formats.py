"""From a file of any supported kind to a table of its raw columns."""

import csv
import gzip
import io
import json
import zipfile
import zlib
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from groklab.errors import InputError
from groklab.files import read_text
from groklab.logs.events import read_events
from groklab.logs.nested import records_frame, tree_frame, without_lists
from groklab.logs.text_tables import read_delimited

MAX_BYTES = 500_000_000
CHUNK_RECORDS = 50_000

_DAMAGE = (
    *(pa.ArrowException, zipfile.BadZipFile, zlib.error, csv.Error),
    *(ValueError, OSError, EOFError, RecursionError),
)


def _check_size(size: int, when: str = "") -> None:
    if size > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES:,} bytes for a log{when}")


def _json_lines(text: str, notes: list[str]) -> pd.DataFrame:
    if text[:100].lstrip().startswith("["):
        return tree_frame(json.loads(text), notes)

    def records() -> Any:
        for number, line in enumerate(io.BytesIO(text.encode()), 1):
            try:
                record = json.loads(line) if line.strip() else {}
            except json.JSONDecodeError as error:
                if number <= text.rstrip().count("\n"):
                    raise InputError(f"line {number} is not JSON: {error.msg}") from None
                notes.append(f"Skipped line {number}, the last, which is cut short.")
                return
            if not isinstance(record, dict):
                raise InputError(f"line {number} is not a JSON object")
            yield record

    stream = records()
    frames: list[pd.DataFrame] = []
    while chunk := list(islice(stream, CHUNK_RECORDS)):
        if len(chunk) < CHUNK_RECORDS and not frames:
            return tree_frame(chunk, notes)  # each line may be a whole run
        frames.append(records_frame(chunk))
    return pd.concat(frames or [pd.DataFrame()], ignore_index=True)


def _json(text: str, notes: list[str]) -> pd.DataFrame:
    try:
        return tree_frame(json.loads(text), notes)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return _json_lines(text, notes)
        raise InputError(f"it is not valid JSON: {error}") from None


def _parquet(path: Path) -> pd.DataFrame:
    file = pyarrow.parquet.ParquetFile(path)
    _check_size(8 * file.metadata.num_rows * file.metadata.num_columns, " once unpacked")
    frame: pd.DataFrame = file.read().flatten().to_pandas(ignore_metadata=True)
    # pandas stores an evenly spaced index as a range in the metadata, and not as a column.
    for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and (index["name"] or index["step"] != 1):
            name = index["name"] or "index"
            if name not in frame:
                frame[name] = range(index["start"], index["stop"], index["step"])
    return without_lists(frame)


def _npz(path: Path, notes: list[str]) -> pd.DataFrame:
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()), " once unpacked")
    arrays: dict[str, Any] = {}
    with np.load(path, allow_pickle=False) as file:
        for name in file.files:
            try:
                array = file[name]
            except ValueError:
                notes.append(f"Skipped {name}, which only pickle could read.")
                continue
            if array.dtype.names:
                arrays |= {field: array[field] for field in array.dtype.names}
            else:
                arrays[name] = array if array.ndim else array.item()
    return tree_frame(arrays, notes)


def _events(path: Path) -> pd.DataFrame:
    files = sorted(path.rglob("*tfevents*")) if path.is_dir() else [path]
    if not files:
        raise InputError("it is a folder without TensorBoard events. Name the log files in it")
    _check_size(sum(file.stat().st_size for file in files))
    return read_events(files, path if path.is_dir() else path.parent)


def _gunzipped(path: Path) -> str:
    with gzip.open(path, "rt", encoding="utf-8-sig") as file:
        text = file.read(MAX_BYTES + 1)
    _check_size(len(text), " once unpacked")
    return text


_TEXT_READERS = {
    **dict.fromkeys((".csv", ".tsv", ".txt", ".log", ".dat"), read_delimited),
    **dict.fromkeys((".jsonl", ".ndjson"), _json_lines),
    ".json": _json,
}


def read_frame(path: Path, notes: list[str]) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError("there is no such file")
    _check_size(path.stat().st_size)
    try:
        if path.is_dir() or "tfevents" in path.name:
            return _events(path)
        if suffix in _TEXT_READERS:
            return _TEXT_READERS[suffix](read_text(path, MAX_BYTES), notes)
        if suffix == ".gz" and (packed := Path(path.stem).suffix.lower()) in _TEXT_READERS:
            return _TEXT_READERS[packed](_gunzipped(path), notes)
        if suffix in (".parquet", ".npz"):
            return _parquet(path) if suffix == ".parquet" else _npz(path, notes)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"it cannot be read as {suffix or 'a log'}: {error}") from error
    known = ", ".join([*_TEXT_READERS, ".parquet", ".npz"])
    raise InputError(
        f"a log must be TensorBoard events, or end in one of: {known}. Text may add .gz"
    )
