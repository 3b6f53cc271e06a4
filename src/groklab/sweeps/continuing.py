"""Where a run starts: at its own checkpoint, or where the same run stopped on a smaller budget."""

import logging
from dataclasses import replace
from pathlib import Path

from groklab.config.schema import Config
from groklab.engine import schedule
from groklab.engine.provenance import NUMERICS_VERSION
from groklab.errors import GroklabError
from groklab.files import NewerFormatError
from groklab.plugins.witness import Witness, difference
from groklab.runs.checkpoint import Checkpoint
from groklab.runs.run import Run
from groklab.runs.store import WritableStore

log = logging.getLogger(__name__)


def _load(path: Path, witness: Witness | None) -> Checkpoint | None:
    try:
        found = Checkpoint.load(path)
    except FileNotFoundError:
        return None
    except NewerFormatError:
        raise
    except GroklabError as error:
        log.warning("%s Training without it.", error)
        return None
    is_current = found.provenance["numerics"] == NUMERICS_VERSION
    return (
        found if is_current and not difference(found.provenance.get("witness"), witness) else None
    )


def _can_be_extended(config: Config) -> bool:
    """Saved weights and restricted loss depend on where the run ends."""
    return not (config.measure.save_weights or config.measure.restricted_loss)


def starting_point(
    config: Config, store: WritableStore, witness: Witness | None, *, extend: bool
) -> Checkpoint | None:
    if own := _load(store.checkpoint_path(config.id), witness):
        return own
    end = _load(store.end_path(config), witness) if extend and _can_be_extended(config) else None
    if not end or end.step >= config.train.steps:
        return None
    # The last point was logged because the budget ended. A longer run has it only on its grid.
    on_grid = schedule.next_log_step(int(end.trace["step"][-2]), config.train) == end.step
    trace = end.trace if on_grid else {key: column[:-1] for key, column in end.trace.items()}
    return replace(end, last_step=config.train.steps, trace=trace)


def keep_end(config: Config, run: Run, end: Checkpoint, store: WritableStore) -> None:
    """Keeps the state of the longest run so far, while a larger budget could take it further."""
    if not _can_be_extended(config):
        return
    path = store.end_path(config)
    if (earlier := _load(path, end.provenance.get("witness"))) and earlier.step > end.step:
        return
    larger = config.with_training(steps=end.step + 1).train
    if run.status != "diverged" and schedule.last_step(run.t_gen, larger) > end.step:
        end.save(path)
    else:
        path.unlink(missing_ok=True)
