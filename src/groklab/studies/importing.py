"""Enters runs that were trained elsewhere into the places that a locked study keeps for them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from groklab.config.keys import EXTRA
from groklab.config.stated import StatedConfig
from groklab.errors import GroklabError, InputError
from groklab.runs.run import Run
from groklab.studies.folder import Folder
from groklab.studies.ledger import Ledger, trace_hash
from groklab.studies.running import registering_locks


def pending(folder: Folder) -> list[StatedConfig]:
    """The imported runs that are missing, and that the locks allow now."""
    locks = registering_locks(folder)
    return [
        config
        for config in folder.protocol.configs()
        if isinstance(config, StatedConfig)
        and locks.get(config.id, "exploratory")
        and not folder.store._has_finished(config.id)
    ]


def place_of(folder: Folder, given: Mapping[str, Any]) -> StatedConfig:
    """The one planned run that agrees with the given keys."""
    locks = registering_locks(folder)
    planned = [c for c in folder.protocol.configs() if isinstance(c, StatedConfig)]
    if not planned:
        raise InputError(f"{folder.protocol_path} has no group with imported = true.")
    planned_keys = {key for config in planned for key in config.settings}
    checked = StatedConfig.of(given).settings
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


def refuse_if_taken(folder: Folder, place: StatedConfig, run: Run | None = None) -> None:
    """Replacing a run would let a result be tried until it pleased. The same trace is harmless."""
    if folder.store._has_finished(place.id):
        stored = folder.store.get(place.id)
        if run is None or trace_hash(stored) != trace_hash(run):
            path = folder.store._run_path(place.id)
            raise GroklabError(f"{path} already holds that run, and a study's runs are final.")


def enter(folder: Folder, arrivals: Sequence[tuple[StatedConfig, Run]]) -> list[Run]:
    """Stores each run in its place. Nothing is stored unless all can be."""
    if len({place.id for place, _ in arrivals}) < len(arrivals):
        raise InputError("Several runs match one planned run. Import each with its own keys.")
    for place, run in arrivals:
        refuse_if_taken(folder, place, run)
        if run.time_unit != "step":
            raise InputError("A study counts optimiser steps. Give --steps-per-epoch.")
    locks, stored = registering_locks(folder), []
    for place, run in arrivals:
        stored.append(folder.store._save(replace(run, id=place.id, lock=locks.get(place.id))))
        if run.status != "crashed":
            ledger = Ledger.read(folder.ledger_path)  # afresh: other recorders may be writing
            ledger.traces[place.id] = trace_hash(stored[-1])
            ledger.write()
    return stored
