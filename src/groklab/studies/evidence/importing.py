"""Enters runs that were trained elsewhere into the places that a locked study keeps for them."""

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from groklab.config.keys import EXTRA
from groklab.errors import GroklabError, InputError
from groklab.grids.imported import ImportedConfig
from groklab.runs.imported import imported_run
from groklab.runs.outcome import CENSORED, milestones_of
from groklab.runs.run import Run, columns_of
from groklab.studies.evidence.ledger import Ledger, trace_hash
from groklab.studies.evidence.running import registering_locks
from groklab.studies.protocol.folder import Folder

log = logging.getLogger(__name__)


def pending(folder: Folder) -> list[ImportedConfig]:
    """The imported runs that are missing, and that the locks allow now."""
    locks, entered = registering_locks(folder), folder.ledger().traces
    return [
        config
        for config in folder.protocol.configs()
        if isinstance(config, ImportedConfig)
        and locks.get(config.id, "exploratory")
        and config.id not in entered
        and not folder.store.has_finished(config.id)
    ]


def place_of(folder: Folder, given: Mapping[str, Any]) -> ImportedConfig:
    """The one planned run that agrees with the given keys."""
    locks = registering_locks(folder)
    planned = [c for c in folder.protocol.configs() if isinstance(c, ImportedConfig)]
    if not planned:
        raise InputError(f"{folder.protocol_path} has no group with imported = true.")
    planned_keys = {key for config in planned for key in config.settings}
    checked = ImportedConfig.of(given).settings
    wanted = {k: checked.get(k) for k in given if k in planned_keys or not k.startswith(EXTRA)}
    described = " ".join(f"{key}={value}" for key, value in wanted.items()) or "no keys"
    matches = [c for c in planned if all(c.settings.get(k) == v for k, v in wanted.items())]
    if not matches:
        raise InputError(f"{folder.protocol_path} plans no imported run with {described}.")
    if len(matches) > 1:
        open_keys = [k for k in planned_keys if len({c.settings.get(k) for c in matches}) > 1]
        raise InputError(
            f"{len(matches)} planned runs match {described}. Give {', '.join(sorted(open_keys))}."
        )
    if not locks.get(matches[0].id, "exploratory"):
        raise GroklabError(f"The run with {described} is held out until `groklab study freeze`.")
    return matches[0]


def refuse_if_taken(
    folder: Folder, ledger: Ledger, place: ImportedConfig, run: Run | None = None
) -> None:
    """Replacing a run would let a result be tried until it pleased. The same trace is harmless."""
    entered = ledger.traces.get(place.id)
    if not entered and folder.store.has_finished(place.id):
        entered = trace_hash(folder.store.get(place.id))
    if entered and (run is None or entered != trace_hash(run)):
        path = folder.store.run_path(place.id)
        raise GroklabError(f"That run was already entered as {path}, and a study's runs are final.")


def _refuse_if_cut_short(place: ImportedConfig, run: Run) -> None:
    """It would count as censored, although it never had its chance."""
    budget, steps = place.settings.get("train.steps", 0), columns_of(run)["step"]
    widest_gap = np.diff(steps).max(initial=0)
    if run.status in CENSORED and run.steps + widest_gap < budget:
        raise InputError(
            f"The run stops at step {run.steps:,} without generalising, and the study plans "
            f"train.steps={budget}."
        )


def _within_budget(place: ImportedConfig, run: Run) -> Run:
    """Otherwise a run could be trained on until it pleased, while the others stay censored."""
    budget = place.settings.get("train.steps")
    if budget is None or run.steps <= budget or run.status == "crashed":
        return run
    end = bisect_right(columns_of(run)["step"], budget)
    trace = {key: values[:end] for key, values in columns_of(run).items()}
    if not np.isfinite(trace.get(column := milestones_of(place.settings)["gen"].column, ())).any():
        raise InputError(f"The run has no {column} within the planned train.steps={budget}.")
    note = f"Left out the steps after the planned train.steps={budget}, up to {run.steps:,}."
    log.warning("%s", note)
    provenance = run.provenance | {"notes": [*run.provenance.get("notes", ()), note]}
    cut = imported_run(place, trace, run.time_unit, run.provenance["source"])
    return replace(cut, provenance=provenance)


def enter(folder: Folder, arrivals: Sequence[tuple[ImportedConfig, Run]]) -> list[Run]:
    """Stores each run in its place. Nothing is stored unless all can be."""
    if len({place.id for place, _ in arrivals}) < len(arrivals):
        raise InputError("Several runs match one planned run. Import each with its own keys.")
    for place, run in arrivals:
        if run.time_unit != "step":
            raise InputError("A study counts optimiser steps. Give --steps-per-epoch.")
        _refuse_if_cut_short(place, run)
    arrivals = [(place, _within_budget(place, run)) for place, run in arrivals]
    locks, stored = registering_locks(folder), []
    with folder.ledger().appending() as ledger:
        for place, run in arrivals:
            refuse_if_taken(folder, ledger, place, run)
        for place, run in arrivals:
            stored.append(folder.store.save(replace(run, id=place.id, lock=locks.get(place.id))))
            if run.status != "crashed":
                ledger.enter(place.id, hash := trace_hash(run))
                if list(ledger.traces.values()).count(hash) > 1:
                    log.warning("Run %s has the same trace as another of the study.", place.id)
    return stored
