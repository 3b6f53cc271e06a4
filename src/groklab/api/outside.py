"""Runs that were trained outside groklab: their logs, or a recorder in their loop."""

import json
import logging
import math
import reprlib
import uuid
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self, SupportsFloat

from groklab.api.study import Study
from groklab.api.training import Spec
from groklab.config.keys import Settings
from groklab.config.stated import StatedConfig, read_stated
from groklab.errors import InputError
from groklab.files import check_folder
from groklab.logs.names import parse_name
from groklab.runs.collection import Runs
from groklab.runs.imported import imported_run
from groklab.runs.run import Run
from groklab.runs.store import DEFAULT_STORE, Store
from groklab.runs.trace import TRACE_KEYS, rounded
from groklab.studies.folder import PROTOCOL, Folder
from groklab.studies.importing import enter, place_of, refuse_if_taken

if TYPE_CHECKING:
    from groklab.logs.reading import Log

Destination = Store | Study | str | Path

log = logging.getLogger(__name__)


class _Target:
    """A store, or a study with its planned runs."""

    def __init__(self, into: Destination, specs: Iterable[Spec]) -> None:
        path = into.path if isinstance(into, Store | Study) else Path(into).expanduser()
        is_study = isinstance(into, Study) or (path / PROTOCOL).exists()
        self.study = Folder(path) if is_study else None
        self.store = self.study.store if self.study else Store(path)
        self.settings, self.preset = read_stated(specs)
        check_folder(self.store.path)

    def config(self, labels: Settings) -> StatedConfig:
        given = labels | self.settings
        return place_of(self.study, given) if self.study else StatedConfig.of(given, self.preset)

    def configs(self, found: "Log") -> list[StatedConfig]:
        """One per run. Keys that were given beat what the log states, which beats a preset."""
        own = [logged.stated | logged.settings for logged in found.runs]
        for key, value in self.settings.items():
            if len({settings[key] for settings in own if key in settings}) > 1:
                raise InputError(
                    f"The log's runs differ in {key}, so {key}={value} cannot hold for all. "
                    "Leave it out."
                )
        return [self._reconciled(run.settings, run.stated, found.notes) for run in found.runs]

    def _reconciled(self, labels: Settings, stated: Settings, notes: list[str]) -> StatedConfig:
        attached, taken = self.config(labels).settings, {}
        for key, value in stated.items():
            if key not in attached or math.isclose(value, attached[key], rel_tol=1e-5):
                continue
            theirs, ours = f"The log states {key}={value}", f"{key}={attached[key]}"
            if key in self.settings:
                note = f"{theirs}. Kept {ours}, as given."
            elif key in labels:  # runs that share a seed are numbered
                continue
            elif self.study:
                raise InputError(
                    f"{theirs}, and the study plans {ours}. If that is right, give it."
                )
            else:
                note, taken[key] = f"{theirs}, which replaces the preset's {attached[key]}.", value
            notes += [note] * (note not in notes)
        try:
            return self.config(taken | labels)
        except InputError as error:
            raise InputError(f"{error} The log states it, so give the right value.") from None

    def save(self, arrivals: list[tuple[StatedConfig, Run]]) -> list[Run]:
        if self.study:
            return enter(self.study, arrivals)
        return [self.store._finished(run.id) or self.store._save(run) for _, run in arrivals]


def import_logs(
    files: str | Path | Iterable[str | Path],
    *specs: Spec,
    store: Destination = DEFAULT_STORE,
    step: str | None = None,
    train_acc: str | None = None,
    test_acc: str | None = None,
    norm: str | None = None,
    run: str | None = None,
    steps_per_epoch: float | None = None,
    accuracy: Literal["fraction", "percent"] | None = None,
) -> Runs:
    """Read training logs into a store or a locked study. Nothing is stored unless all can be.

    `specs` attach a config: whole if they name a preset, and otherwise only the keys given.
    What was chosen is logged as a warning, and kept in each run's provenance["notes"].
    """
    from groklab.logs.columns import Flags
    from groklab.logs.reading import read_log

    columns = {"step": step, "train_acc": train_acc, "test_acc": test_acc, "norm": norm, "run": run}
    flags = Flags(**columns, steps_per_epoch=steps_per_epoch, accuracy=accuracy)
    target, arrivals = _Target(store, specs), []
    for file in [files] if isinstance(files, str | Path) else files:
        path = Path(file).expanduser()
        found = read_log(path, flags)
        configs = target.configs(found)
        log.warning("%s", "\n  ".join([f"{path}:", *found.notes]))
        # Lightning calls every log metrics.csv, so the folder is part of the name.
        source = f"{path.parent.name}/{path.name}" if path.parent.name else path.name
        for logged, config in zip(found.runs, configs, strict=True):
            made = imported_run(config, logged.trace, logged.time_unit, source)
            made.provenance["notes"] = found.notes
            arrivals.append((config, made))
    return Runs(target.save(arrivals))


class Recorder:
    """Logs your own training loop into a store, or into its place in a locked study.

    with Recorder({"seed": 0}, store="runs") as recorder:
        recorder.log(step, train_acc=..., test_acc=...)
    """

    def __init__(self, *specs: Spec, store: Destination = DEFAULT_STORE) -> None:
        self._target = _Target(store, specs)
        self._config = self._target.config({})
        if self._target.study:
            refuse_if_taken(self._target.study, self._config)
        self._points: dict[int, dict[str, float]] = {}
        self._names: set[str] = set()
        # If the process is killed, `groklab import` reads this file.
        self._journal = self._target.store.path / "recording" / f"{uuid.uuid4().hex}.jsonl"
        self.run: Run | None = None

    def log(self, step: SupportsFloat, **values: SupportsFloat | None) -> None:
        """Accuracies are fractions, and None is a gap. Names of your own become further columns."""
        at, earliest = _number("The step", step), next(reversed(self._points), 0)
        if self.run or not (at.is_integer() and earliest <= at < 2**53):
            cause = "is closed" if self.run else f"needs a whole step of {earliest} or more"
            raise InputError(f"The recorder {cause}, and got step {at:.15g}.")
        numbers = {k: rounded(_number(k, v)) for k, v in values.items() if v is not None}
        for name in numbers.keys() & {"train_acc", "test_acc"}:
            if not (0 <= numbers[name] <= 1 or math.isnan(numbers[name])):
                raise InputError(f"{name}={numbers[name]:g} must be a fraction from 0 to 1.")
        _refuse_other_spellings(self._names | values.keys())
        self._names |= values.keys()
        if not numbers:
            return
        self._points.setdefault(int(at), {}).update(numbers)
        self._journal.parent.mkdir(parents=True, exist_ok=True)
        with self._journal.open("a") as file:
            file.write(json.dumps({"step": int(at), **numbers}) + "\n")

    def close(self) -> Run:
        """Store the run. Leaving the `with` block does this."""
        return self.run or self._store(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif not self.run and any("test_acc" in point for point in self._points.values()):
            # A study must not mistake a run that was cut off for one that spent its budget.
            self._store(f"{kind.__name__}: {error}" if self._target.study else None)

    def _store(self, error: str | None) -> Run:
        names = dict.fromkeys(name for point in self._points.values() for name in point)
        if "test_acc" not in names:
            raise InputError("The recorder got no test_acc, so there is no run to store.")
        ordered = sorted(names, key=lambda name: (*TRACE_KEYS, name).index(name))
        columns = {name: [p.get(name, math.nan) for p in self._points.values()] for name in ordered}
        run = imported_run(
            self._config, {"step": list(self._points), **columns}, "step", "recorder"
        )
        if error:
            run = replace(run, status="crashed", error=error)
        (self.run,) = self._target.save([(self._config, run)])
        self._journal.unlink(missing_ok=True)
        return self.run


def _number(name: str, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):  # PyTorch raises RuntimeError
        raise InputError(f"{name} must be a single number, not {reprlib.repr(value)}.") from None


def _refuse_other_spellings(names: set[str]) -> None:
    """No milestone is read from val_acc, and a loop should not learn that only at its end."""
    for name in sorted(names):
        parsed = parse_name(name)
        ours = f"{parsed.split}_acc" if parsed.split else "test_acc"
        if parsed.metric == "acc" and not (parsed.rest or parsed.derived or ours in names):
            raise InputError(
                f"The recorder reads milestones from train_acc and test_acc, and got {name}. "
                f"Rename it, or log {ours} beside it."
            )
