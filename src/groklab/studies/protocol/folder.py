"""Where a study keeps each of its parts, and the studies that ship with groklab."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from groklab.errors import InputError, unknown
from groklab.files import check_folder, write_atomically
from groklab.runs.store import WritableStore
from groklab.studies.documents import Document, read_document
from groklab.studies.evidence.ledger import Ledger
from groklab.studies.protocol.schema import Protocol, read_protocol

PROTOCOL = "study.toml"
LOCK_KINDS = ("protocol", "freeze", "draw")
_SHIPPED = Path(__file__).parents[2] / "bundled-data" / "studies"  # a checkout has studies/
_BUNDLED = _SHIPPED if _SHIPPED.is_dir() else Path(__file__).parents[4] / "studies"
GALLERY_PATH = _BUNDLED / "gallery.toml"


@dataclass(frozen=True)
class Folder:
    """A snapshot: the protocol is read once, so each operation makes its own Folder."""

    path: Path

    @property
    def protocol_path(self) -> Path:
        return self.path / PROTOCOL

    @cached_property
    def protocol(self) -> Protocol:
        if not self.protocol_path.exists():
            raise InputError(f"{self.path} has no {PROTOCOL}. `groklab study init` starts one.")
        protocol, draw = read_protocol(self.protocol_path, self._lock()), self.lock_path("draw")
        return protocol.with_drawn(read_document(draw)["runs"]) if draw.exists() else protocol

    def _lock(self) -> Document:
        path = self.lock_path("protocol")
        return read_document(path) if path.exists() else {}

    def ledger(self) -> Ledger:
        return Ledger(self.path / "ledger.jsonl", begun_at_lock=self._lock().get("ledger", False))

    def begin_ledger(self) -> None:
        with self.ledger().appending() as ledger:
            if ledger.is_lost:
                ledger.begin(read_document(self.lock_path("protocol"))["hash"])

    def lock_path(self, kind: str) -> Path:
        return self.path / "locks" / f"{kind}.json"

    def lock_paths(self) -> list[Path]:
        """The locks that exist, in the order in which they are issued."""
        return [path for path in map(self.lock_path, LOCK_KINDS) if path.exists()]

    @property
    def store(self) -> WritableStore:
        return WritableStore(self.path / "runs")

    @property
    def results_path(self) -> Path:
        return self.path / "report" / "results.json"

    @property
    def html_path(self) -> Path:
        return self.path / "report" / "report.html"

    @property
    def markdown_path(self) -> Path:
        return self.path / "report" / "report.md"


def bundled_names() -> list[str]:
    return sorted(path.parent.name for path in _BUNDLED.glob(f"*/{PROTOCOL}"))


def bundled(name: str) -> Folder:
    if name.lower() not in bundled_names():
        raise unknown("bundled study", name, bundled_names())
    return Folder(_BUNDLED / name.lower())


def earlier_studies(folder: Folder) -> list[Folder]:
    """The studies whose runs join this one's fitting set: beside it, or else bundled."""
    prediction = folder.protocol.prediction
    beside = {
        name: Folder(folder.path.resolve().parent / name)
        for name in (prediction.earlier if prediction else ())
    }
    return [
        study if study.protocol_path.exists() else bundled(name) for name, study in beside.items()
    ]


def copy_bundled(name: str, folder: Folder) -> None:
    """Copy a bundled study's protocol and locks. A folder that already has them is continued."""
    source = bundled(name)
    check_folder(folder.path)
    locks = {folder.path / "locks" / p.name: p.read_bytes() for p in source.path.glob("locks/*")}
    if folder.path.exists() and any(not p.name.startswith(".") for p in folder.path.iterdir()):
        present = [path.read_bytes() == content for path, content in locks.items() if path.exists()]
        if not (present and all(present)):
            raise InputError(f"{folder.path} holds something else. Choose another with --out.")
    is_new = not folder.lock_paths()
    for path, content in (
        locks | {folder.protocol_path: source.protocol_path.read_bytes()}
    ).items():
        if not path.exists():
            write_atomically(path, content)
    if is_new:
        folder.begin_ledger()
