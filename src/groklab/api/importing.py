"""Logs of runs that were trained outside groklab."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from groklab.api.destination import Destination, Place
from groklab.api.training import Spec
from groklab.runs.collection import Runs
from groklab.runs.imported import imported_run
from groklab.runs.store import DEFAULT_STORE

log = logging.getLogger(__name__)


def import_logs(
    files: str | Path | Iterable[str | Path],
    *specs: Spec,
    store: Place = DEFAULT_STORE,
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
    target, arrivals = Destination(store, specs), []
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
