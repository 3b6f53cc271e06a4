"""Trains the runs of a locked study."""

from groklab.config.keys import to_config
from groklab.config.presets import PRESETS
from groklab.errors import GroklabError
from groklab.runs.collection import Runs
from groklab.runs.run import Run
from groklab.studies.folder import Folder
from groklab.studies.ledger import Ledger, trace_hash
from groklab.studies.locks import protocol_lock
from groklab.sweeps.progress import Observer, Progress
from groklab.sweeps.runner import train_missing


def registering_locks(folder: Folder) -> dict[str, str]:
    """The hash that each confirmatory run must record, by run id."""
    lock = protocol_lock(folder)["hash"]
    return {config.id: lock for config in folder.protocol.configs(confirmatory_only=True)}


def check_lock_of(run: Run, folder: Folder, locks: dict[str, str]) -> None:
    if run.id in locks and run.lock != locks[run.id]:
        cause = "under another lock" if run.lock else "outside `groklab study run`"
        raise GroklabError(
            f"{folder.store._run_path(run.id)} was trained {cause}, "
            f"so it does not record the hash of {folder.lock_path('protocol')}."
        )


def run_study(folder: Folder, jobs: int | None, observer: Observer) -> Runs:
    locks = registering_locks(folder)
    ledger = Ledger.read(folder.ledger_path)
    configs = folder.protocol.configs()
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
    for run in runs:
        enter(run)
    if folder.protocol.checks and not ledger.checks:
        from groklab.engine.checks import run_checks  # imports JAX

        config = to_config(PRESETS[folder.protocol.checks.preset.lower()].settings)
        ledger.checks = [check.to_dict() for check in run_checks(config)]
        ledger.write()
    return runs
