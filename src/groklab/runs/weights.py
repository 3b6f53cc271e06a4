"""A model's weights as a safetensors file."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from groklab.errors import GroklabError
from groklab.files import require_format, write_atomically
from groklab.runs.checkpoint import Arrays

FORMAT = 1


def write_weights(path: Path, weights: Arrays, metadata: Mapping[str, str] | None = None) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in weights.items()}
    notes = {"groklab_format": str(FORMAT), **(metadata or {})}
    write_atomically(path, safetensors.numpy.save(dense, notes))


def read_weights(path: Path) -> Arrays:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            require_format(path, int(file.metadata()["groklab_format"]), FORMAT)
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise GroklabError(f"{path} is damaged. Delete it, and a replay makes it again.") from error
