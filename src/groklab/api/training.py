"""Training and checking, from Python."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from groklab.api.watching import Watch
from groklab.config.moments import When
from groklab.config.overrides import Axes, Override, load_source, parse_overrides
from groklab.config.presets import DEFAULT_PRESET, PRESETS
from groklab.config.schema import Config
from groklab.engine.backend import Device
from groklab.errors import GroklabError, InputError
from groklab.grids.grid import expand
from groklab.report.progress import progress_display
from groklab.runs.collection import Runs
from groklab.runs.run import Run, crash_messages
from groklab.runs.store import DEFAULT_STORE, StoreLike, as_store
from groklab.sweeps.planning import expected_seconds
from groklab.sweeps.pools import Hardware, run_checks
from groklab.sweeps.runner import train_missing
from groklab.tasks.build import task_rows

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger(__name__)

Spec = Override | Path
"""A preset's name or a TOML file (first, and optional), "key=value", or {key: value}."""


def axes_of(specs: Iterable[Spec]) -> tuple[Axes, Axes]:
    """The preset's or the file's, and the overrides."""
    first, *rest = [*specs] or [DEFAULT_PRESET]
    is_override = isinstance(first, str) and "=" in first and not first.lower().endswith(".toml")
    if is_override or not isinstance(first, str | Path):
        first, rest = DEFAULT_PRESET, [first, *rest]
    base = load_source(first)
    return base, parse_overrides(str(spec) if isinstance(spec, Path) else spec for spec in rest)


def configs_of(
    specs: Iterable[Spec], *, single: bool = False, keep_failed: bool = False
) -> list[Config]:
    base, overrides = axes_of(specs)
    for key, values in (base | overrides).items():
        if single and len(values) > 1:
            raise InputError(f"{key} has {len(values):,} values. Give one, or use `groklab sweep`.")
    return expand(base, overrides, keep_failed=keep_failed)


def run_configs(
    configs: list[Config],
    store: StoreLike,
    hardware: Hardware,
    force: bool,
    progress: bool,
    watch: Watch | None = None,
) -> Runs:
    store = as_store(store)
    configs = watch.applied_to(configs) if watch else configs
    with progress_display(progress) as observer:
        runs = train_missing(
            configs, store, hardware, force=force, observer=observer, cost=expected_seconds
        )
    if watch:
        watch.complete(runs, hardware, progress)
    return runs


def run_config(
    config: Config,
    store: StoreLike,
    hardware: Hardware,
    force: bool,
    progress: bool,
    watch: Watch | None = None,
) -> Run:
    (run,) = run_configs([config], store, hardware, force, progress, watch)
    if run.status == "crashed":
        raise GroklabError(f"Run {run.id} crashed. {run.error}")
    return run


def train(
    *specs: Spec,
    store: StoreLike = DEFAULT_STORE,
    device: Device = "cpu",
    force: bool = False,
    progress: bool = True,
    snapshots: When | None = None,
    measures: str | Iterable[str] = (),
) -> Run:
    """Train one run, or fetch it if the store has it. Raises GroklabError if it crashes.

    `snapshots` are kept as it trains, and `measures` are then taken on them, without a replay.

    >>> run = groklab.train("quadratic", {"task.p": 59}, "seed=1")
    >>> run.status, run.t_mem, run.t_gen
    ('generalised', 10, 42)
    """
    (config,) = configs_of(specs, single=True)
    return run_config(
        config, store, Hardware(device=device), force, progress, Watch.of(snapshots, measures)
    )


def sweep(
    *specs: Spec,
    store: StoreLike = DEFAULT_STORE,
    jobs: int | None = None,
    device: Device = "cpu",
    client: Any = None,
    force: bool = False,
    progress: bool = True,
    snapshots: When | None = None,
    measures: str | Iterable[str] = (),
) -> Runs:
    """Train every combination that the store lacks, on all cores unless `jobs` says otherwise.

    `client` is a Dask client, or its scheduler's address, to train on instead.
    A run that crashes is returned with that status, and does not stop the others.

    >>> groklab.sweep("quadratic", "task.p=59", {"optimizer.weight_decay": [3, 5]}, "seed=0..1")
    <Runs: 4 (4 generalised)>
    """
    configs = configs_of(specs, keep_failed=True)
    watch = Watch.of(snapshots, measures)
    runs = run_configs(configs, store, Hardware(jobs, device, client), force, progress, watch)
    for message in crash_messages(runs):
        log.warning("%s", message)
    return runs


def check_rows(*specs: Spec) -> list[dict[str, Any]]:
    (config,) = configs_of(specs, single=True)
    return run_checks(config)


def preset_rows() -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "description": preset.description,
            "config": configs_of([name])[0].resolved(),
        }
        for name, preset in PRESETS.items()
    ]


def as_table(rows: list[dict[str, Any]]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame(rows)


def check(*specs: Spec) -> pd.DataFrame:
    """Check a config's gradients against finite differences, and its decay against the formula.

    >>> groklab.check("task.p=7", "model.width=16")["passed"].tolist()
    [True, True, True, True]
    """
    return as_table(check_rows(*specs))


def presets() -> pd.DataFrame:
    """Each preset's name, description and resolved config.

    >>> groklab.presets().set_index("name")["config"]["nanda"]["task"]
    {'name': 'modadd', 'p': 113, 'train_fraction': 0.3}
    """
    return as_table(preset_rows())


def list_tasks() -> pd.DataFrame:
    """Each task family's name, formula and size keys.

    >>> groklab.list_tasks().head(2)
         name formula       keys
    0  modadd   a + b  task.p=31
    1  modsub   a − b  task.p=31
    """
    return as_table(task_rows())
