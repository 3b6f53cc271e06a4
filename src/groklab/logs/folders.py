"""What TensorBoard and MLflow write, as a table with a row per value."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from groklab.errors import InputError
from groklab.logs.names import RUN_LABEL, parse_name
from groklab.logs.nested import stacked_runs

Scalar = tuple[int, str, float]
FRAMING = 16  # a record's length and its two checksums, in bytes


def _scalars(file: Path, notes: list[str]) -> Iterator[Scalar]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.types_pb2 import DT_STRING
        from tensorboard.summary.writer.record_writer import masked_crc32c
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("TensorBoard logs need: pip install 'groklab[tensorboard]'") from None
    read = 0
    for record in RawEventFileLoader(str(file)).Load():  # it stops at damage without a word
        read += len(record) + FRAMING
        for value in (event := Event.FromString(record)).summary.value:
            if value.HasField("simple_value"):
                yield event.step, value.tag, value.simple_value
            elif value.tensor.dtype not in (0, DT_STRING) and not value.tensor.tensor_shape.dim:
                yield event.step, value.tag, float(make_ndarray(value.tensor).real)
    if rest := file.read_bytes()[read:].rstrip(b"\0"):
        has_length = masked_crc32c(rest[:8]) == int.from_bytes(rest[8:12], "little")
        is_last = has_length and int.from_bytes(rest[:8], "little") + FRAMING > len(rest)
        if len(rest) >= FRAMING and not is_last:
            cause = f"{file.name} is damaged after byte {read:,} of {file.stat().st_size:,}"
            raise InputError(f"{cause}. Cut a copy there to import the steps before it")
        notes.append(f"Skipped the last record of {file.name}, which is cut short.")


def _prefix(folder: Sequence[str], tags: set[str]) -> str:
    """Where the split is named elsewhere, a folder such as test_run only names a run."""
    plain = [part for part in folder if not parse_name(part).rest]
    label = [part for part in folder if part not in plain]
    if label and any(parse_name(name).split for name in (*plain, *tags)):
        return "/".join(label) + " - " + "/".join([*plain, ""])
    return "/".join([*folder, ""])


def read_events(files: Sequence[Path], root: Path, notes: list[str]) -> pd.DataFrame:
    """The subfolders of `root` lead their files' tags."""
    folders: dict[Path, list[Scalar]] = defaultdict(list)
    for file in files:
        folders[file.parent.relative_to(root)] += _scalars(file, notes)
    rows = []
    for folder, scalars in folders.items():
        prefix = _prefix(folder.parts, {tag for _, tag, _ in scalars})
        rows += [(step, prefix + tag, value) for step, tag, value in scalars]
    in_epochs = any(tag.endswith(("/epoch_accuracy", "/epoch_loss")) for _, tag, _ in rows)  # Keras
    return pd.DataFrame(rows, columns=["epoch" if in_epochs else "step", "tag", "value"])


def read_mlflow(files: Sequence[Path], notes: list[str]) -> pd.DataFrame:
    """Each file is RUN/metrics/NAME, with lines of a time, a value and a step."""
    runs: dict[Path, list[pd.DataFrame]] = defaultdict(list)
    for file in files:
        folder = next(parent for parent in file.parents if parent.name == "metrics")
        lines = pd.Series(re.findall(r"\S.*", file.read_text("utf-8-sig")), dtype=object)
        cells = lines.str.extract(r"^(?P<time>\d+)\s+(?P<value>\S+)\s+(?P<step>\S+)")
        if cells["step"][:-1].isna().any():
            raise InputError(f"{file.name} has a line that is not a time, a value and a step")
        if cells["step"].isna().any():
            notes.append(f"Skipped the last line of {file.name}, which is cut short.")
        runs[folder.parent].append(cells.dropna().assign(tag=file.relative_to(folder).as_posix()))
    tables = {}
    for run, parts in runs.items():
        rows = pd.concat(parts).astype({"time": float}).sort_values("time", kind="stable")
        params = {f.name: f.read_text("utf-8").strip() for f in run.glob("params/*") if f.is_file()}
        tables[run.name] = rows.drop(columns="time"), params
    return stacked_runs(tables, RUN_LABEL)
