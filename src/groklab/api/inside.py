"""Looking inside finished runs, from Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from groklab.analysis.explaining import explanation, measures_for
from groklab.config.moments import Moments, When
from groklab.engine.backend import Device
from groklab.errors import InputError
from groklab.files import check_output_path, user_path, write_atomically
from groklab.networks.network import Network
from groklab.networks.registry import MEASURES, measure_behind, unknown_measure
from groklab.report.explanation import explanation_page
from groklab.report.progress import counter_display, progress_display
from groklab.runs.run import Run, columns_of, with_measured
from groklab.runs.store import DEFAULT_STORE, Store, as_store
from groklab.runs.trace import Trace, logged
from groklab.sweeps.measuring import measure_runs
from groklab.sweeps.pools import Hardware
from groklab.sweeps.replaying import Snapshots, network_of, require_weights, steps_of

if TYPE_CHECKING:
    import pandas as pd

StoreLike = Store | str | Path


def runs_of(runs: Run | str | Iterable[Run | str], store: StoreLike = DEFAULT_STORE) -> list[Run]:
    given = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    if not all(isinstance(run, Run | str) for run in given):
        raise InputError("Give a Run or Runs, as train, sweep and Store.runs return them.")
    found = (run if isinstance(run, Run) else as_store(store).get(str(run)) for run in given)
    return list({run.id: run for run in found}.values())


def _one_step(run: Run | str, at: int | str, store: StoreLike) -> tuple[Run, int]:
    if len(runs := runs_of(run, store)) != 1:
        raise InputError(f"Give one run, not {len(runs)}.")
    require_weights(runs[0])
    if len(steps := steps_of(runs[0], Moments.of(at))) != 1:
        raise InputError(f"at={at} names {len(steps)} steps. Give a step, or mem, gen or end.")
    return runs[0], steps[0]


def network(
    run: Run | str,
    at: int | str = "end",
    *,
    store: StoreLike = DEFAULT_STORE,
    device: Device = "cpu",
    progress: bool = True,
) -> Network:
    """A run's network at a step, or at "mem", "gen" or "end". An id is looked up in `store`.

    If the store has no snapshot of that step, the run is replayed up to it, on `device`.

    Example: network(run, at="gen").weights["embed"]
    """
    run, step = _one_step(run, at, store)
    with progress_display(progress, "Replaying") as observer:
        net = network_of(run, step, Hardware(device=device), observer)
    final = cache(partial(network, run, device=device, progress=progress))
    return net if step == run.steps else replace(net, _final=final)


def _logged_column(run: Run, name: str) -> Trace | None:
    trace = columns_of(run)
    column = next((c for c in trace if c.lower() == name.lower() and c != "step"), None)
    return dict(zip(("step", column), logged(trace, column), strict=True)) if column else None  # type: ignore[arg-type]


def measured_traces(
    runs: Sequence[Run], names: Sequence[str], at: When, hardware: Hardware, progress: bool
) -> dict[str, dict[str, Trace]]:
    """By run id, and then by name. A column that a run logged is not measured again."""
    found: dict[str, dict[str, Trace]] = {run.id: {} for run in runs}
    lacking: dict[tuple[str, ...], list[Run]] = {}
    for run in runs:
        found[run.id] = {name: own for name in names if (own := _logged_column(run, name))}
        others = [name for name in names if name not in found[run.id]]
        for name in others:
            if measure_behind(name) in MEASURES:
                lacking.setdefault(tuple(dict.fromkeys(map(measure_behind, others))), []).append(
                    run
                )
                break
    for name in names:
        if measure_behind(name) not in MEASURES and not any(name in own for own in found.values()):
            raise unknown_measure(name, *(c for c in columns_of(runs[0]) if c != "step"))
    moments, count = Moments.of(at), counter_display(progress)
    with progress_display(progress, "Replaying") as observer:
        for wanted, members in lacking.items():
            known = [name for name in wanted if name in MEASURES]
            for run, traces in measure_runs(members, known, moments, hardware, observer, count):
                found[run.id] |= traces
    return found


def measure(
    runs: Run | str | Iterable[Run | str],
    *names: str,
    at: When = "log",
    store: StoreLike = DEFAULT_STORE,
    jobs: int | None = None,
    device: Device = "cpu",
    progress: bool = True,
) -> pd.DataFrame:
    """A row for each run and step: its id, the step, and each measure's columns.

    `at` lists steps and milestones, or is "log", "log:N" or "every:N". Runs are replayed where
    snapshots are missing, and the values are kept beside them. Crashed runs are left out.

    Example: measure(runs, "restricted_loss", "sharpness", at=[0, "mem", "gen"])
    """
    import pandas as pd

    chosen = [run for run in runs_of(runs, store) if run.status != "crashed"]
    names = tuple(n for name in names for n in ([name] if isinstance(name, str) else name))
    if not (chosen and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"Give finished runs, and a measure's name: {', '.join(MEASURES)}.")
    found = measured_traces(chosen, names, at, Hardware(jobs, device), progress)
    tables = {
        id: pd.concat(
            [pd.DataFrame(t).groupby("step").last() for t in traces.values()], axis=1, sort=True
        )
        for id, traces in found.items()
        if traces
    }
    return pd.concat(tables, names=["id", "step"]).reset_index().astype({"step": int})


def with_columns(runs: Sequence[Run], columns: Sequence[str]) -> list[Run]:
    """The runs, with whichever of these columns are measures."""
    found = measured_traces(runs, columns, "log", Hardware(), progress=True)
    return [with_measured(run, found[run.id]) for run in runs]


def explain(
    run: Run | str,
    path: str | Path | None = None,
    *,
    at: int | str = "end",
    store: StoreLike = DEFAULT_STORE,
    progress: bool = True,
) -> dict[str, Any]:
    """What the network learnt and when, as `explain --json` prints it. `path` gets the HTML page.

    Example: explain(run, "explain.html")["key_frequencies"]
    """
    if path is not None:
        check_output_path(user_path(path), [".html"])
    run, step = _one_step(run, at, store)
    names = measures_for(Snapshots(run).start)
    moments = f"log,{step}"
    run = with_measured(run, measured_traces([run], names, moments, Hardware(), progress)[run.id])
    net = network(run, step, progress=progress)
    if not all(np.isfinite(array).all() for array in net.weights.values()):
        raise InputError(f"The run had diverged by step {step:,}. Give an earlier one with --at.")
    found = explanation(run, net)
    if path is not None:
        write_atomically(user_path(path), explanation_page(run, net, found))
    return found
