"""A laboratory for grokking. The names below are the public API; all submodules are private."""

from groklab.api.prediction import (
    compare_theories,
    describe_task,
    fit_theory,
    list_theories,
    plan,
    predict,
)
from groklab.api.study import Study, replicate
from groklab.api.training import check, list_tasks, plot, presets, sweep, train
from groklab.errors import GroklabError, InputError
from groklab.runs.collection import Runs
from groklab.runs.run import Run
from groklab.runs.store import Store
from groklab.studies.statistics import register_statistic
from groklab.theories.registry import register_theory
from groklab.theories.theory import Refusal, Theory

__all__ = [
    "GroklabError",
    "InputError",
    "Refusal",
    "Run",
    "Runs",
    "Store",
    "Study",
    "Theory",
    "check",
    "compare_theories",
    "describe_task",
    "fit_theory",
    "list_tasks",
    "list_theories",
    "plan",
    "plot",
    "predict",
    "presets",
    "register_statistic",
    "register_theory",
    "replicate",
    "sweep",
    "train",
]
