"""Figures, comparisons and weights of stored runs, from Python."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from groklab.analysis.pairing import Member, compare_pairs, pair_up
from groklab.analysis.transformer_lens import for_lens
from groklab.engine.choosing import network_at
from groklab.errors import InputError
from groklab.files import check_output_path
from groklab.grids.resolving import to_config
from groklab.report.curves import curves_figure
from groklab.report.figures import save_figure
from groklab.report.phases import phase_figure
from groklab.runs.run import Run
from groklab.runs.store import DEFAULT_STORE, Store, as_store
from groklab.runs.trace import finite_or_none
from groklab.runs.weights import write_weights
from groklab.tasks.dataset import checked_inputs

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _finished(runs: Run | Iterable[Run]) -> list[Run]:
    chosen = [runs] if isinstance(runs, Run) else list(runs)
    if not all(isinstance(run, Run) for run in chosen):
        raise InputError("Give a Run or Runs, as train, sweep and Store.runs return them.")
    return [run for run in chosen if run.status != "crashed"]


def plot(
    runs: Run | Iterable[Run],
    path: str | Path | None = None,
    *,
    bands: bool = False,
    phase: tuple[str, str] | None = None,
) -> Figure:
    """Draw curves, and save them if given a .png, .pdf or .svg path.

    `bands` draws each cell's median with the range of its seeds. `phase` names two keys, and
    draws a phase diagram over them instead.
    """
    chosen = _finished(runs)
    if not chosen:
        raise InputError("There are no runs to plot. `groklab runs` lists what the store holds.")
    figure = phase_figure(chosen, *phase) if phase else curves_figure(chosen, bands=bands)
    if path is not None:
        save_figure(figure, Path(path))
    return figure


def compare_runs(control: Iterable[Run], treated: Iterable[Run]) -> dict[str, Any]:
    """The median ratio of treated to control t_gen over pairs of equal seeds, and a sign test."""
    arms = _finished(control), _finished(treated)
    if len({run.time_unit for arm in arms for run in arm}) > 1:
        raise InputError("Some runs count epochs. Import them with --steps-per-epoch.")
    first, second = ([Member(r.settings, r) for r in arm] for arm in arms)
    pairs = [(first[i], second[j]) for i, j in pair_up(first, second)]
    if not pairs:
        raise InputError("The two arms share no seed, so no runs can be paired.")
    statuses = Counter(member.run.status for pair in pairs for member in pair if member.run)
    figures = {name: finite_or_none(value) for name, value in compare_pairs(pairs).items()}
    return figures | {
        "censored": statuses["memorised"] + statuses["underfit"],
        "diverged": statuses["diverged"],
        "unpaired": len(first) + len(second) - 2 * len(pairs),
    }


def export_weights(
    id: str,
    path: str | Path,
    *,
    at: int | str = "end",
    store: Store | str | Path = DEFAULT_STORE,
    transformer_lens: bool = False,
) -> dict[str, Any]:
    """Write saved weights as safetensors. Returns the config, which the file's metadata holds too.

    With `transformer_lens`, both are under TransformerLens's names.
    """
    check_output_path(Path(path), [".safetensors"])
    store = as_store(store)
    run, weights = store.get(id), store.weights(id, at)
    config = run.config
    if transformer_lens:
        config, weights = for_lens(run, weights)
    write_weights(Path(path), weights, {"run": run.id, "config": json.dumps(config)})
    return config


def logits(
    id: str,
    operands: ArrayLike,
    *,
    at: int | str = "end",
    store: Store | str | Path = DEFAULT_STORE,
) -> np.ndarray:
    """The outputs [rows, classes] that saved weights give for rows of inputs."""
    store = as_store(store)
    network = network_at(to_config(store.get(id).settings), store.weights(id, at))
    return network.logits(checked_inputs(np.asarray(operands), network.data.signature))
