"""A lock is a hashed copy of a commitment, made while its runs do not exist."""

import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from groklab.errors import GroklabError, InputError
from groklab.files import digest
from groklab.studies.documents import Document, differences, hashed, read_document, write_document
from groklab.studies.folder import Folder
from groklab.studies.overlap import OVERLAP_RULE, earlier_runs, stores_to_search
from groklab.studies.protocol import Protocol
from groklab.studies.rehearsal import rehearse
from groklab.studies.statistics import Custom
from groklab.studies.targets import check_prediction_plan


def code_hash() -> str:
    package = Path(__file__).parent.parent
    sources = {
        path.relative_to(package).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in package.rglob("*.py")
    }
    return digest(sources)


def custom_statistics(protocol: Protocol) -> list[Custom]:
    return [h.statistic for h in protocol.hypotheses if isinstance(h.statistic, Custom)]


def refuse_second_issue(folder: Folder, kind: str) -> None:
    if folder.lock_path(kind).exists():
        raise GroklabError(
            f"{folder.lock_path(kind)} exists, and a lock is never issued twice. "
            "Record a change of plan under [[amendments]]."
        )


def issue_lock(folder: Folder, kind: str, content: Document) -> Document:
    created = datetime.now(UTC).isoformat(timespec="seconds")
    code = {"groklab": version("groklab"), "sha256": code_hash()}
    lock = hashed({"kind": kind, "created": created, "code": code, **content})
    write_document(folder.lock_path(kind), lock)
    return lock


def lock_protocol(folder: Folder, other_stores: Iterable[str | Path] = ()) -> Document:
    protocol = folder.protocol
    refuse_second_issue(folder, "protocol")
    if all(hypothesis.exploratory for hypothesis in protocol.hypotheses):
        raise InputError(
            f"{folder.protocol_path}: hypotheses: all are exploratory, so none can be locked."
        )
    rehearse(protocol)
    statistics = {custom.name: custom.source_hash() for custom in custom_statistics(protocol)}
    configs = protocol.confirmatory_configs()
    seen = earlier_runs(configs, stores_to_search(folder, other_stores), "confirmatory")
    content = {"protocol": protocol.registered(), "already_seen": seen, "statistics": statistics}
    if protocol.prediction:
        check_prediction_plan(folder)
    return issue_lock(folder, "protocol", content | {"overlap_rule": OVERLAP_RULE})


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


def freeze_lock(folder: Folder) -> Document | None:
    """The study's freeze, if it has one, once it is shown to follow the first lock."""
    path, forecast = folder.lock_path("freeze"), folder.protocol.forecast
    if not path.exists():
        return None
    lock = read_document(path)
    if lock.get("protocol_lock") != protocol_lock(folder)["hash"]:
        raise GroklabError(f"{path} follows another lock than {folder.lock_path('protocol')}.")
    if changed := differences(lock["forecast"], forecast and forecast.model_dump()):
        where = f"forecast.{changed[0]}".rstrip(".")
        raise GroklabError(f"{folder.protocol_path} differs from {path} at {where}. Restore it.")
    return lock


def changed_statistics(folder: Folder) -> set[str]:
    recorded = protocol_lock(folder)["statistics"]
    return {
        custom.name
        for custom in custom_statistics(folder.protocol)
        if custom.available and recorded.get(custom.name) not in (None, custom.source_hash())
    }
