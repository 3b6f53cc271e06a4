"""Trains the runs of a locked study. Held-out runs wait for the freeze."""

import logging
from collections.abc import Iterable, Mapping

from groklab.config.keys import to_config
from groklab.config.presets import PRESETS
from groklab.config.schema import Config
from groklab.errors import GroklabError
from groklab.runs.collection import Runs
from groklab.runs.run import Run
from groklab.studies.evidence.ledger import Ledger, trace_hash
from groklab.studies.locks.chain import draw_lock, freeze_lock, protocol_lock
from groklab.studies.protocol.folder import Folder
from groklab.sweeps.planning import expected_seconds
from groklab.sweeps.pools import Hardware
from groklab.sweeps.progress import Observer, Progress
from groklab.sweeps.runner import train_missing

log = logging.getLogger(__name__)


def registering_locks(folder: Folder) -> dict[str, str | None]:
    """The hash that each confirmatory run must record, by run id. None until it may be trained."""
    first, last = protocol_lock(folder), draw_lock(folder) or freeze_lock(folder)
    fitting = {config.id: first["hash"] for config in folder.protocol.fitting_configs()}
    return fitting | {
        c.id: last["hash"] if last else None for c in folder.protocol.held_out_configs()
    }


def check_lock_of(run: Run, folder: Folder, locks: Mapping[str, str | None]) -> None:
    if run.id in locks and (run.lock is None or run.lock != locks[run.id]):
        held_out = any(config.id == run.id for config in folder.protocol.held_out_configs())
        lock_path = folder.lock_paths()[-1 if held_out else 0]
        cause = "under another lock" if run.lock else "outside `groklab study run`"
        raise GroklabError(
            f"{folder.store._run_path(run.id)} was trained {cause}, "
            f"so it does not record the hash of {lock_path}. If the lock is the original, "
            "move that run away and `groklab study run` trains it again."
        )


def run_study(folder: Folder, hardware: Hardware, observer: Observer) -> Runs:
    locks = registering_locks(folder)
    configs = [
        config
        for config in folder.protocol.configs()
        if isinstance(config, Config) and locks.get(config.id, "exploratory")
    ]
    stored = {config.id: folder.store._finished(config.id) for config in configs}
    for run in filter(None, stored.values()):
        check_lock_of(run, folder, locks)
    with Ledger.editing(folder.ledger_path) as ledger:
        for id in (id for id, run in stored.items() if run is None):
            ledger.traces.pop(id, None)  # another machine may retrain it to another trace
    entered = set(ledger.traces)

    def enter(runs: Iterable[Run | None]) -> int:
        new = {
            r.id: trace_hash(r) for r in runs if r and r.status != "crashed" and r.id not in entered
        }
        if new:
            with Ledger.editing(folder.ledger_path) as current:
                current.traces = new | current.traces
            entered.update(new)
        return len(new)

    def observe(progress: Progress) -> None:
        enter([progress.latest])
        observer(progress)

    runs = train_missing(
        configs, folder.store, hardware, observer=observe, locks=locks, cost=expected_seconds
    )
    if late := enter(runs):
        log.warning("%s lacked %d stored run(s), and now lists them.", ledger.path, late)
    if folder.protocol.checks and not ledger.checks:
        from groklab.engine.checks import run_checks  # imports JAX

        config = to_config(PRESETS[folder.protocol.checks.preset.lower()].settings)
        checks = [check.to_dict() for check in run_checks(config)]
        with Ledger.editing(folder.ledger_path) as ledger:
            ledger.checks = checks
    return runs
