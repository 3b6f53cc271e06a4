"""Keeps what a study commits to apart from what has already been seen."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from groklab.errors import GroklabError, InputError
from groklab.grids.imported import Planned
from groklab.runs.identity import cell_identity, training_identity
from groklab.runs.run import SHORT_ID, Run
from groklab.runs.store import WritableStore
from groklab.studies.documents import Document
from groklab.studies.protocol.folder import Folder
from groklab.studies.protocol.schema import Protocol

log = logging.getLogger(__name__)

OVERLAP_RULE = (
    "Two runs overlap if they have the same task table, row for row and label for label, and the "
    "same settings apart from seeds, budget, stop rule, thresholds and log grid."
)
_KNOWN_RULE = " The draw lists any run of a usual task whose cell was fitted, as already seen."


def overlap_rule(protocol: Protocol) -> str:
    if protocol.prediction and protocol.prediction.draw:
        return (
            "A drawn family is rejected if, at any of its sizes, its table is that of a fitted or "
            "drawn family with tokens or classes renamed, or operands reordered."
        ) + _KNOWN_RULE * bool(protocol.prediction.draw.field)
    return OVERLAP_RULE


def stores_to_search(folder: Folder, others: Iterable[str | Path]) -> list[WritableStore]:
    """A study's folder stands for its store."""
    stores = [
        WritableStore(path / "runs" if (path / "runs").is_dir() else path)
        for path in map(Path, others)
    ]
    for store in stores:
        if not store.path.is_dir():
            raise InputError(f"The store {store.path} does not exist.")
        if store.is_empty():
            log.warning("The store %s holds no runs.", store.path)
    return [folder.store, *stores]


def earlier_runs(
    configs: Sequence[Planned], stores: Sequence[WritableStore], role: str
) -> list[Document]:
    """Refuses if any of `configs` has been trained. Returns their cells' runs of other seeds."""
    settings = [config.settings for config in configs]
    trained, cells = set(map(training_identity, settings)), set(map(cell_identity, settings))
    seen: dict[str, Document] = {}
    for store in stores:
        runs = [
            r for r in store.runs() if r.status != "crashed" and cell_identity(r.settings) in cells
        ]
        found = [store.run_path(r.id) for r in runs if training_identity(r.settings) in trained]
        half_trained = (store.checkpoint_path(config.id) for config in configs)
        found += [path for path in half_trained if path.exists()]
        if found:
            raise GroklabError(
                f"Refusing: {len(found)} {role} run(s) already exist, such as {found[0]}. "
                "Register fresh seeds, and disclose the earlier runs as a pilot."
            )
        seen |= {r.id: {"id": r.id, "seed": r.config.get("seed"), "status": r.status} for r in runs}
    return list(seen.values())


def refuse_overlap(fitting: Iterable[Planned | Run], held_out: Iterable[Planned]) -> None:
    cells = {cell_identity(config.settings): config for config in fitting}
    for config in held_out:
        if twin := cells.get(cell_identity(config.settings)):
            task = " ".join(f"task.{k}={v}" for k, v in config.resolved().get("task", {}).items())
            raise GroklabError(
                f"Refusing: the held-out run {config.id[:SHORT_ID]} ({task}) overlaps the fitting "
                f"run {twin.id[:SHORT_ID]}. {OVERLAP_RULE}"
            )
