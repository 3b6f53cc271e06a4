"""A lock is a hashed copy of a commitment, made while its runs do not exist."""

import hashlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from groklab.config.keys import Settings, flatten
from groklab.config.schema import Config
from groklab.errors import GroklabError, InputError
from groklab.files import digest
from groklab.runs.cells import SEED_KEYS
from groklab.runs.run import Run
from groklab.runs.store import Store
from groklab.studies.documents import Document, differences, hashed, read_document, write_document
from groklab.studies.folder import Folder
from groklab.studies.protocol import Protocol
from groklab.studies.statistics import Custom
from groklab.studies.verdicts import check_formulas

# These decide how long a run is watched and how, and not what it does.
OBSERVATION_KEYS = (
    "train.steps",
    "train.log_every",
    "train.stop",
    "train.mem_threshold",
    "train.gen_threshold",
)


def _without(settings: Settings, keys: Iterable[str]) -> frozenset[tuple[str, Any]]:
    return frozenset((key, settings[key]) for key in settings.keys() - set(keys))


def code_hash() -> str:
    package = Path(__file__).parent.parent
    sources = {
        path.relative_to(package).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in package.rglob("*.py")
    }
    return digest(sources)


def custom_statistics(protocol: Protocol) -> list[Custom]:
    return [h.statistic for h in protocol.hypotheses if isinstance(h.statistic, Custom)]


def earlier_runs(configs: Sequence[Config], stores: Sequence[Store], role: str) -> list[Document]:
    """Refuses if any of `configs` has been trained. Returns their cells' runs of other seeds."""
    settings = [flatten(config.resolved()) for config in configs]
    trained = {_without(s, OBSERVATION_KEYS) for s in settings}
    cells = {_without(s, OBSERVATION_KEYS + SEED_KEYS) for s in settings}
    seen: dict[str, Run] = {}
    for store in stores:
        runs = [run for run in store.runs() if run.status != "crashed"]
        found = [
            store._run_path(r.id)
            for r in runs
            if _without(r._settings, OBSERVATION_KEYS) in trained
        ]
        half_trained = (store._checkpoint_path(config.id) for config in configs)
        found += [path for path in half_trained if path.exists()]
        if found:
            raise GroklabError(
                f"Refusing: {len(found)} {role} run(s) already exist, such as {found[0]}. "
                "Register fresh seeds, and disclose the earlier runs as a pilot."
            )
        seen |= {
            r.id: r for r in runs if _without(r._settings, OBSERVATION_KEYS + SEED_KEYS) in cells
        }
    return [
        {"id": id, "seed": run.config["seed"], "status": run.status} for id, run in seen.items()
    ]


def stores_to_search(folder: Folder, others: Iterable[str | Path]) -> list[Store]:
    stores = [Store(path) for path in others]
    for store in stores:
        if not store.path.is_dir():
            raise InputError(f"The store {store.path} does not exist.")
    return [folder.store, *stores]


def issue_lock(folder: Folder, kind: str, content: Document) -> Document:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    code = {"groklab": version("groklab"), "sha256": code_hash()}
    lock = hashed({"kind": kind, "created": created, "code": code, **content})
    write_document(folder.lock_path(kind), lock)
    return lock


def lock_protocol(folder: Folder, other_stores: Iterable[str | Path] = ()) -> Document:
    protocol = folder.protocol
    if folder.lock_path("protocol").exists():
        raise GroklabError(
            f"{folder.lock_path('protocol')} exists, and a lock is never issued twice. "
            "Record a change of plan under [[amendments]]."
        )
    if all(hypothesis.exploratory for hypothesis in protocol.hypotheses):
        raise InputError(
            f"{folder.protocol_path}: hypotheses: all are exploratory, so none can be locked."
        )
    check_formulas(protocol)
    statistics = {custom.name: custom.source_hash() for custom in custom_statistics(protocol)}
    configs = protocol.configs(confirmatory_only=True)
    seen = earlier_runs(configs, stores_to_search(folder, other_stores), "confirmatory")
    content = {"protocol": protocol.registered(), "already_seen": seen, "statistics": statistics}
    return issue_lock(folder, "protocol", content)


def protocol_lock(folder: Folder) -> Document:
    """The study's lock, once it is shown to be whole and to match study.toml."""
    path = folder.lock_path("protocol")
    registered = folder.protocol.registered()
    if not path.exists():
        raise GroklabError(f"{path} does not exist. Run `groklab study lock {folder.path}` first.")
    lock = read_document(path)
    if changed := differences(lock.get("protocol"), registered):
        raise GroklabError(
            f"{folder.protocol_path} differs from {path} at {', '.join(changed[:5])}. Restore it. "
            "Additions need exploratory = true, and a change of plan goes under [[amendments]]."
        )
    return lock
