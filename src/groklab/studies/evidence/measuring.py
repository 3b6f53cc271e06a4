"""Enters a study's measures in its ledger, so that a reader needs no code and no snapshots."""

from collections.abc import Iterable

from groklab.runs.run import Run
from groklab.studies.evidence.ledger import Ledger
from groklab.studies.locks.measures import STUDY_MOMENTS, Wanted
from groklab.sweeps.measuring import measure_runs
from groklab.sweeps.pools import Hardware
from groklab.sweeps.progress import Observer


def enter_measures(
    locked: Wanted,
    free: Wanted,
    runs: Iterable[Run],
    ledger: Ledger,
    hardware: Hardware,
    observer: Observer,
) -> None:
    """A verdict's values are entered once. Exploratory ones, in `free`, follow their code."""
    lacking: dict[tuple[bool, frozenset[str]], list[Run]] = {}
    for run in (run for run in runs if run.status != "crashed"):
        own = locked.get(run.id, set())
        entered = ledger.measured.get(ledger.traces[run.id], {}).keys()
        for is_free, names in ((False, own - entered), (True, free.get(run.id, set()) - own)):
            if names:
                lacking.setdefault((is_free, frozenset(names)), []).append(run)
    # The verdicts' come first, so that a mistake in an exploratory measure cannot hold them up.
    for (_, wanted), members in sorted(lacking.items(), key=lambda item: item[0][0]):
        for work, found in measure_runs(members, sorted(wanted), STUDY_MOMENTS, hardware, observer):
            trace, departed = ledger.traces[work.run.id], work.snapshots.departs_at is not None
            with ledger.appending():
                for name, columns in found.items():
                    ledger.enter_measure(trace, name, columns, departed=departed)
