"""The ledger: a hash of each trace, written as its run finishes.

A run file's own checksum reveals damage. The ledger also reveals a run that was rewritten with a
new checksum, or removed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from groklab.runs.run import Run
from groklab.runs.sealed import checksum
from groklab.studies.documents import Document, hashed, read_document, write_document


def trace_hash(run: Run) -> str:
    columns = sorted(run._columns.items())
    return checksum(key.encode() + np.array(column, "<f8").tobytes() for key, column in columns)


@dataclass
class Ledger:
    path: Path
    traces: dict[str, str] = field(default_factory=dict)
    checks: list[Document] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.exists():
            return cls(path)
        document = read_document(path)
        return cls(path, document["traces"], document["checks"])

    @classmethod
    @contextmanager
    def editing(cls, path: Path) -> Iterator[Self]:
        """Several sweeps or recorders may fill one study at once."""
        from filelock import FileLock

        with FileLock(path.with_name(".ledger.lock")):
            ledger = cls.read(path)
            yield ledger
            ledger._write()

    def _write(self) -> None:
        content = {"traces": dict(sorted(self.traces.items())), "checks": self.checks}
        write_document(self.path, hashed(content))
