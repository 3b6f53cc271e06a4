"""The ledger: a line for each trace as its run finishes, appended and never rewritten.

A run file's own checksum reveals damage. The ledger also reveals a run that was rewritten with a
new checksum, removed, or replaced by another.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np

from groklab.errors import GroklabError
from groklab.files import digest, require_format
from groklab.runs.run import Run, columns_of, now
from groklab.runs.sealed import checksum, json_line
from groklab.runs.trace import Trace, trace_from_json, trace_to_json
from groklab.studies.documents import Document, read_document

FORMAT = 2  # format 1 is one JSON document, which is still read as the start of the ledger


def trace_hash(run: Run) -> str:
    columns = sorted(columns_of(run).items())
    return checksum(key.encode() + np.array(column, "<f8").tobytes() for key, column in columns)


class Ledger:
    """Each line's hash covers the line before it."""

    def __init__(self, path: Path, *, begun_at_lock: bool = False) -> None:
        self.path, self._begun_at_lock = path, begun_at_lock
        self.traces: dict[str, str] = {}
        self.measured: dict[str, dict[str, Trace]] = {}  # by a trace's hash, and then by name
        self.departed: set[str] = set()  # traces that were measured on a replay unlike them
        self.checks: list[Document] = []
        self.replaced: list[Document] = []  # the lines that gave a run another trace
        self.restarted: str | None = None  # when it began again, after being deleted
        self.hashes: list[str] = []
        self._bytes_read = 0
        if (first := path.with_suffix(".json")).exists():
            document = read_document(first)
            self.traces, self.checks = document["traces"], document["checks"]
        self._catch_up()

    @property
    def is_lost(self) -> bool:
        return self._begun_at_lock and not self.hashes

    @contextmanager
    def appending(self) -> Iterator[Self]:
        """Several sweeps or recorders may fill one study at once."""
        from filelock import FileLock

        with FileLock(self.path.with_name(".ledger.lock")):
            self._catch_up()
            yield self

    def begin(self, lock: str) -> None:
        self._write({"lock": lock})

    def enter(self, id: str, trace: str) -> None:
        if self.traces.get(id) != trace:
            self._append({"run": id, "trace": trace})

    def enter_measure(self, trace: str, name: str, columns: Trace, *, departed: bool) -> None:
        """`departed` says that the values come from a replay which did not match the trace."""
        entry = {"on": trace, "measure": name, "columns": trace_to_json(columns)}
        if trace_to_json(self.measured.get(trace, {}).get(name, {})) != entry["columns"]:
            self._append(entry | {"departed": departed})

    def enter_checks(self, checks: list[Document]) -> None:
        self._append({"checks": checks})

    def restart_if_lost(self) -> None:
        if self.is_lost:
            self._write({"restarted": True})

    def _append(self, entry: Document) -> None:
        self.restart_if_lost()
        self._write(entry)

    def _write(self, entry: Document) -> None:
        entry = entry | now() | ({} if self.hashes else {"format": FORMAT})
        line = json_line(entry | {"hash": self._next_hash(entry)}) + b"\n"
        with self.path.open("ab") as file:
            file.truncate(self._bytes_read)  # drops half a line that a crash left
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._catch_up()

    def _next_hash(self, entry: Document) -> str:
        return digest([self.hashes[-1:], entry])

    def _catch_up(self) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self._bytes_read)
            for line in file:
                if line.endswith(b"\n"):
                    self._take(self._checked(line))
                    self._bytes_read += len(line)

    def _checked(self, line: bytes) -> Any:
        try:
            entry = json.loads(line)
            require_format(self.path, entry.get("format", FORMAT), FORMAT)
            if (stated := entry.pop("hash")) == self._next_hash(entry):
                self.hashes.append(stated)
                return entry
        except (ValueError, KeyError, TypeError, AttributeError):
            pass
        number = len(self.hashes) + 1
        raise GroklabError(f"{self.path} was changed: line {number} does not match its hash.")

    def _take(self, entry: Document) -> None:
        if "run" in entry:
            self.replaced += [entry] * (entry["run"] in self.traces)
            self.traces[entry["run"]] = entry["trace"]
        if "measure" in entry:
            of_run = self.measured.setdefault(entry["on"], {})
            of_run[entry["measure"]] = trace_from_json(entry["columns"])
            self.departed |= {entry["on"]} if entry["departed"] else set()
        self.checks = entry.get("checks", self.checks)
        if "restarted" in entry:
            self.restarted = entry["time"]
