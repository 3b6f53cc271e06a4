"""A model's weights as a safetensors file."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from groklab.errors import GroklabError
from groklab.files import require_format, write_atomically
from groklab.runs.checkpoint import Arrays

FORMAT = 1


class Snapshot(NamedTuple):
    weights: Arrays
    departs_at: int | None = None  # where the replay that made them left the run's stored trace


def write_weights(path: Path, weights: Arrays, metadata: Mapping[str, str] | None = None) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in weights.items()}
    notes = {"groklab_format": str(FORMAT), **(metadata or {})}
    write_atomically(path, safetensors.numpy.save(dense, notes))


def write_snapshot(path: Path, snapshot: Snapshot) -> None:
    notes = {} if snapshot.departs_at is None else {"departs_at": str(snapshot.departs_at)}
    write_weights(path, snapshot.weights, notes)


def read_snapshot(path: Path) -> Snapshot:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            notes = file.metadata()
            require_format(path, int(notes["groklab_format"]), FORMAT)
        departs_at = int(notes["departs_at"]) if "departs_at" in notes else None
        return Snapshot(safetensors.numpy.load_file(path), departs_at)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise GroklabError(f"{path} is damaged. Delete it, and a replay makes it again.") from error
