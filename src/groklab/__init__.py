"""A laboratory for grokking. The names below are the public API; all submodules are private."""

from groklab.api import check, list_tasks, plot, presets, sweep, train
from groklab.errors import GroklabError, InputError
from groklab.runs.collection import Runs
from groklab.runs.run import Run
from groklab.runs.store import Store

__all__ = [
    "GroklabError",
    "InputError",
    "Run",
    "Runs",
    "Store",
    "check",
    "list_tasks",
    "plot",
    "presets",
    "sweep",
    "train",
]
