"""A laboratory for grokking. The names below are the public API; all submodules are private."""

from groklab.api.study import Study, replicate
from groklab.api.training import check, list_tasks, plot, presets, sweep, train
from groklab.errors import GroklabError, InputError
from groklab.runs.collection import Runs
from groklab.runs.run import Run
from groklab.runs.store import Store
from groklab.studies.statistics import register_statistic

__all__ = [
    "GroklabError",
    "InputError",
    "Run",
    "Runs",
    "Store",
    "Study",
    "check",
    "list_tasks",
    "plot",
    "presets",
    "register_statistic",
    "replicate",
    "sweep",
    "train",
]
