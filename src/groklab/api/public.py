"""The names that `import groklab` offers."""

from groklab.api.analysis import compare_runs, export_weights, logits, plot
from groklab.api.forecasting import forecast
from groklab.api.importing import import_logs
from groklab.api.inside import explain, measure, network
from groklab.api.plugins import register_model, register_optimizer, register_task
from groklab.api.prediction import (
    compare_theories,
    describe_task,
    fit_theory,
    list_theories,
    plan,
    predict,
)
from groklab.api.recorder import Recorder
from groklab.api.searching import find
from groklab.api.study import Study, list_gallery, replicate
from groklab.api.training import check, list_tasks, presets, sweep, train
from groklab.errors import GroklabError, InputError, Refusal
from groklab.networks.network import Network
from groklab.networks.registry import register_measure
from groklab.runs.collection import Runs
from groklab.runs.run import Run
from groklab.runs.store import Store
from groklab.studies.hypotheses.statistics import register_statistic
from groklab.studies.verification import Verification
from groklab.sweeps.searching import Boundary
from groklab.tasks.dataset import Dataset
from groklab.theories.answering.predicting import FittedTheory, Prediction
from groklab.theories.inputs import Inputs
from groklab.theories.registry import register_theory
from groklab.theories.theory import Theory

__all__ = [
    "Boundary",
    "Dataset",
    "FittedTheory",
    "GroklabError",
    "InputError",
    "Inputs",
    "Network",
    "Prediction",
    "Recorder",
    "Refusal",
    "Run",
    "Runs",
    "Store",
    "Study",
    "Theory",
    "Verification",
    "check",
    "compare_runs",
    "compare_theories",
    "describe_task",
    "explain",
    "export_weights",
    "find",
    "fit_theory",
    "forecast",
    "import_logs",
    "list_gallery",
    "list_tasks",
    "list_theories",
    "logits",
    "measure",
    "network",
    "plan",
    "plot",
    "predict",
    "presets",
    "register_measure",
    "register_model",
    "register_optimizer",
    "register_statistic",
    "register_task",
    "register_theory",
    "replicate",
    "sweep",
    "train",
]
