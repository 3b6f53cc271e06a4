"""What the training loop needs from a library that takes the steps."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from groklab.errors import InputError
from groklab.networks.network import Network
from groklab.runs.checkpoint import Arrays
from groklab.tasks.dataset import Data

Device = Literal["cpu", "gpu"]


class NoDeviceError(InputError):
    """The device that was asked for is not there, so no run can be trained."""


class Scores(NamedTuple):
    train_loss: float
    train_right: float  # rows
    test_loss: float
    test_right: float
    weight_norm: float
    grad_norm: float  # on the whole training split


class Backend(Protocol):
    """Holds runs of one shape, each in a lane. Its steps depend only on state, seed and step."""

    lanes: int  # the first of the runs that it was given, as many as it can hold
    steps_per_call: int
    provenance: dict[str, Any]

    def data(self, lane: int) -> Data: ...

    def take_steps(self, firsts: Sequence[int], count: int) -> None:
        """`firsts` holds the step that each lane is at."""

    def scores(self) -> Sequence[Scores]: ...

    def network(self, lane: int) -> Network: ...

    def export(self, lane: int) -> Arrays:
        """All that a backend must be given at its start, to continue from here."""
