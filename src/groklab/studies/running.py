"""Trains the runs of a locked study. Held-out runs wait for the freeze."""

import logging
from collections.abc import Mapping

from groklab.config.keys import to_config
from groklab.config.presets import PRESETS
from groklab.config.schema import Config
from groklab.errors import GroklabError
from groklab.runs.collection import Runs
from groklab.runs.run import Run
from groklab.studies.folder import Folder
from groklab.studies.ledger import Ledger, trace_hash
from groklab.studies.locks import freeze_lock, protocol_lock
from groklab.sweeps.progress import Observer, Progress
from groklab.sweeps.runner import train_missing

log = logging.getLogger(__name__)


def registering_locks(folder: Folder) -> dict[str, str | None]:
    """The hash that each confirmatory run must record, by run id. None until it may be trained."""
    first, freeze = protocol_lock(folder), freeze_lock(folder)
    fitting = {config.id: first["hash"] for config in folder.protocol.fitting_configs()}
    return fitting | {
        c.id: freeze["hash"] if freeze else None for c in folder.protocol.held_out_configs()
    }


def check_lock_of(run: Run, folder: Folder, locks: Mapping[str, str | None]) -> None:
    if run.id in locks and (run.lock is None or run.lock != locks[run.id]):
        held_out = any(config.id == run.id for config in folder.protocol.held_out_configs())
        lock_path = folder.lock_path("freeze" if held_out else "protocol")
        cause = "under another lock" if run.lock else "outside `groklab study run`"
        raise GroklabError(
            f"{folder.store._run_path(run.id)} was trained {cause}, "
            f"so it does not record the hash of {lock_path}. If the lock is the original, "
            "move that run away and `groklab study run` trains it again."
        )


def run_study(folder: Folder, jobs: int | None, observer: Observer) -> Runs:
    locks = registering_locks(folder)
    ledger = Ledger.read(folder.ledger_path)
    configs = [
        config
        for config in folder.protocol.configs()
        if isinstance(config, Config) and locks.get(config.id, "exploratory")
    ]
    for config in configs:
        if run := folder.store._finished(config.id):
            check_lock_of(run, folder, locks)
        else:
            ledger.traces.pop(config.id, None)  # another machine may retrain it to another trace

    def enter(run: Run | None) -> None:
        if run and run.status != "crashed" and run.id not in ledger.traces:
            ledger.traces[run.id] = trace_hash(run)
            ledger.write()

    def observe(progress: Progress) -> None:
        enter(progress.latest)
        observer(progress)

    runs = train_missing(configs, folder.store, jobs=jobs, observer=observe, locks=locks)
    if late := [run for run in runs if run.status != "crashed" and run.id not in ledger.traces]:
        log.warning("%s lacked %d stored run(s), and now lists them.", ledger.path, len(late))
        for run in late:
            enter(run)
    if folder.protocol.checks and not ledger.checks:
        from groklab.engine.checks import run_checks  # imports JAX

        config = to_config(PRESETS[folder.protocol.checks.preset.lower()].settings)
        ledger.checks = [check.to_dict() for check in run_checks(config)]
        ledger.write()
    return runs
