"""A run in mid-flight: all that it takes to continue to exactly the same trace."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from groklab.errors import GroklabError
from groklab.files import require_format, write_atomically
from groklab.runs.sealed import checksum
from groklab.runs.trace import Trace

FORMAT = 1

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Checkpoint:
    step: int
    last_step: int  # where the run will stop, as far as is known
    seconds: float
    trace: Trace
    provenance: dict[str, Any]
    arrays: list[NDArray[Any]]  # weights and optimiser state
    saved_weights: dict[str, Arrays] = field(default_factory=dict)  # new, for the store to keep

    @property
    def finished(self) -> bool:
        return self.step == self.last_step

    def save(self, path: Path) -> None:
        plain = {k: v for k, v in vars(self).items() if k not in ("arrays", "saved_weights")}
        record = json.dumps(plain).encode()
        tensors = [np.frombuffer(record, np.uint8), *self.arrays]
        metadata = {"format": str(FORMAT), "sha256": _checksum(tensors)}
        named = {str(number): tensor for number, tensor in enumerate(tensors)}
        write_atomically(path, safetensors.numpy.save(named, metadata))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata()
                require_format(path, int(metadata["format"]), FORMAT)
                tensors = [file.get_tensor(str(number)) for number in range(len(file.keys()))]
            if metadata["sha256"] != _checksum(tensors):
                raise ValueError("wrong checksum")
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise GroklabError(f"{path} is damaged.") from error
        return cls(**json.loads(tensors[0].tobytes()), arrays=tensors[1:])


def _checksum(tensors: list[NDArray[Any]]) -> str:
    return checksum(tensor.tobytes() for tensor in tensors)
