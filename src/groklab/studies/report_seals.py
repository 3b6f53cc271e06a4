"""Checks on a report that was written earlier."""

import hashlib
from pathlib import Path

from groklab.errors import GroklabError
from groklab.studies.documents import Document, read_document
from groklab.studies.evidence.ledger import Ledger
from groklab.studies.protocol.folder import Folder

_SEAL = "<!-- SHA-256 of the text above: {} -->\n"


def sealed_page(text: str) -> str:
    """HTML or Markdown with a closing comment that lets `verify` notice an edit."""
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest())


def check_page(path: Path) -> None:
    text = path.read_text(encoding="utf-8", errors="replace")
    if text != sealed_page(text.rpartition("<!-- SHA-256")[0]):
        raise GroklabError(f"{path} was edited. `groklab study report` writes it again.")


def earlier_results(folder: Folder) -> Document | None:
    return read_document(folder.results_path) if folder.results_path.exists() else None


def check_amendments(folder: Folder, earlier: Document) -> None:
    amendments = [amendment.model_dump(mode="json") for amendment in folder.protocol.amendments]
    if amendments[: len(earlier["amendments"])] != earlier["amendments"]:
        raise GroklabError(
            f"{folder.protocol_path} changes an amendment that {folder.results_path} lists. "
            "Restore it: amendments are only appended."
        )


def check_ledger(folder: Folder, ledger: Ledger, earlier: Document) -> None:
    """One that was deleted discloses that by itself."""
    last = earlier.get("ledger")
    if last and last not in ledger.hashes and not (ledger.restarted or ledger.is_lost):
        raise GroklabError(
            f"{ledger.path} has lost lines since {folder.results_path} was written, "
            "so runs may have been replaced. Restore it."
        )
