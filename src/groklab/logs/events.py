"""TensorBoard events, as a table with a row per value."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd

from groklab.errors import InputError
from groklab.logs.names import parse_name

Scalar = tuple[int, str, float]


def _scalars(file: Path) -> Iterator[Scalar]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError("TensorBoard logs need the extra: pip install '.[tensorboard]'") from None
    for event in EventFileLoader(str(file)).Load():
        for value in event.summary.value:
            if (array := make_ndarray(value.tensor)).ndim == 0 and array.dtype.kind in "fiu":
                yield event.step, value.tag, float(array)


def _prefix(folder: Sequence[str], tags: set[str]) -> str:
    """Where the split is named elsewhere, a folder such as test_run only names a run."""
    plain = [part for part in folder if not parse_name(part).rest]
    label = [part for part in folder if part not in plain]
    if label and any(parse_name(name).split for name in (*plain, *tags)):
        return "/".join(label) + " - " + "/".join([*plain, ""])
    return "/".join([*folder, ""])


def read_events(files: Sequence[Path], root: Path) -> pd.DataFrame:
    """The subfolders of `root` lead their files' tags."""
    folders: dict[Path, list[Scalar]] = defaultdict(list)
    for file in files:
        folders[file.parent.relative_to(root)] += _scalars(file)
    rows = []
    for folder, scalars in folders.items():
        prefix = _prefix(folder.parts, {tag for _, tag, _ in scalars})
        rows += [(step, prefix + tag, value) for step, tag, value in scalars]
    frame = pd.DataFrame(rows, columns=["step", "tag", "value"])
    in_epochs = frame["tag"].str.endswith("/epoch_accuracy").any()  # Keras
    return frame.rename(columns={"step": "epoch"}) if in_epochs else frame
