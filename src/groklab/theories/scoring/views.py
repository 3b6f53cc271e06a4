"""The parts of a run with which the forecaster is scored, since users' logs hold more or less."""

from collections.abc import Collection
from typing import NamedTuple


class View(NamedTuple):
    label: str
    groups: frozenset[str]


_ACCURACY = frozenset({"steps", "test_acc"})
_CURVES = _ACCURACY | {"train_acc", "train_loss", "test_loss"}
_CONFIG = {"rates", "config"}

# The most telling first.
VIEWS = {
    "config": View("accuracies, losses, norm and config", _CURVES | {"weight_norm"} | _CONFIG),
    "config_and_accuracy": View("test accuracy and config", _ACCURACY | _CONFIG),
    "rates": View("accuracies, losses, lr and decay", _CURVES | {"rates"}),
    "curve": View("accuracies and losses", _CURVES),
    "accuracy": View("test accuracy alone", _ACCURACY),
}
BASELINES = {
    "config_and_wait": "config, given no generalisation yet",
    "config_alone": "config alone",
    "steps_so_far": "a fixed multiple of the steps so far",
}


def view_within(groups: Collection[str]) -> str | None:
    """Its score may be quoted for a forecast from `groups`, which knew at least as much."""
    return next((name for name, view in VIEWS.items() if view.groups.issubset(groups)), None)
