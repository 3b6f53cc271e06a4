"""A study's runs, checked against its lock and ledger before anything is concluded from them."""

from collections.abc import Collection
from dataclasses import dataclass, field

from groklab.errors import GroklabError
from groklab.runs.run import Run
from groklab.runs.store import read_run
from groklab.studies.evidence.ledger import Ledger, trace_hash
from groklab.studies.evidence.running import check_lock_of, registering_locks
from groklab.studies.protocol.folder import Folder


@dataclass
class Evidence:
    ledger: Ledger
    runs: dict[str, Run] = field(default_factory=dict)  # with milestones read off the traces
    problems: list[str] = field(default_factory=list)

    def sound_runs(self) -> dict[str, Run]:
        if self.problems:
            raise GroklabError(f"{self.problems[0]} `groklab study verify` lists every problem.")
        return self.runs


def gather_evidence(folder: Folder, known_to_exist: Collection[str] = ()) -> Evidence:
    """Raises if a lock or the ledger is broken. Problems with single runs are collected."""
    locks = registering_locks(folder)
    evidence = Evidence(Ledger.read(folder.ledger_path))
    for config in folder.protocol.configs():
        path = folder.store._run_path(config.id)
        entered = evidence.ledger.traces.get(config.id)
        try:
            run = read_run(path) if path.exists() else None
            if run is None or run.status == "crashed":
                if entered or config.id in known_to_exist:
                    raise GroklabError(f"{path} has gone missing.")
                continue
            check_lock_of(run, folder, locks)
            if run.config != config.resolved() or entered not in (None, trace_hash(run)):
                raise GroklabError(f"{path} was changed after its run finished.")
            if not entered and config.id in known_to_exist:
                raise GroklabError(f"{folder.ledger_path} has lost its entry for {path.name}.")
            evidence.runs[config.id] = run.with_thresholds()
        except (GroklabError, OSError) as error:
            evidence.problems.append(str(error))
    return evidence
