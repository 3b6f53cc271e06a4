"""Finding the value of a key at which runs stop generalising, from Python."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from groklab.api.training import Spec, axes_of
from groklab.config.keys import OPTIONS, SEED_KEYS, WATCHING_KEYS
from groklab.config.overrides import Axes
from groklab.config.schema import Config
from groklab.engine.backend import Device
from groklab.errors import InputError
from groklab.grids.grid import combinations, count_runs, expand
from groklab.grids.resolving import checked_setting, known_key, own_keys
from groklab.report.progress import progress_display
from groklab.runs.store import DEFAULT_STORE, StoreLike, writable
from groklab.sweeps.pools import Hardware
from groklab.sweeps.runner import Runner
from groklab.sweeps.searching import DEFAULT_RUNS, MIN_SEEDS, Boundary, Range, Search, run_searches

MAX_SEARCHES = 100
MAX_RUNS = 1000


def _range(key: str, between: Sequence[float]) -> Range:
    if key in (*SEED_KEYS, *WATCHING_KEYS):
        raise InputError(f"{key} does not change what a run learns, so it has no boundary.")
    try:
        low, high = sorted(map(float, between))
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"between must be two different numbers, not {between}.")
    ends = [checked_setting(key, int(end) if end.is_integer() else end) for end in (low, high)]
    return Range(ends[0], ends[1], _takes_whole_numbers(key, low, high))


def _takes_whole_numbers(key: str, low: float, high: float) -> bool:
    if key in own_keys():
        return isinstance(own_keys()[key], int) and low.is_integer() and high.is_integer()
    return isinstance(checked_setting(key, low), int)


def _config_at(base: Axes, given: Axes, key: str, value: float, seeds_used: int) -> Config:
    first = checked_setting("seed", (base | given).get("seed", [0])[0])
    (config,) = expand(base, given | {key: [value], "seed": [first + seeds_used]})
    if key not in config.settings and value != OPTIONS.get(key):
        raise InputError(f"{key} does nothing in these runs, so it has no boundary.")
    return config


def swept_keys(specs: Sequence[Spec], key: str) -> list[str]:
    base, given = axes_of(specs)
    return [k for k, values in (base | given).items() if len(values) > 1 and k != key.lower()]


def find(
    *specs: Spec,
    key: str,
    between: Sequence[float],
    tolerance: float | None = None,
    max_runs: int = DEFAULT_RUNS,
    store: StoreLike = DEFAULT_STORE,
    jobs: int | None = None,
    device: Device = "cpu",
    client: Any = None,
    progress: bool = True,
) -> Boundary | list[Boundary]:
    """The value of `key` at which half of the seeds generalise within train.steps.

    It stops once the 95% interval is within ±`tolerance`, by default a 24th of the range.
    If another key has several values, it gives a list with a search for each.

    >>> specs = "quadratic", "task.p=23", "model.width=128", "train.steps=150", "train.log_every=10"
    >>> found = groklab.find(*specs, key="task.train_fraction", between=(0.2, 0.9))
    >>> round(found.value, 2), found.generalises
    (0.43, 'above')
    """
    (base, given), key = axes_of(specs), known_key(key)
    span, swept = _range(key, between), swept_keys(specs, key)
    if key in given:
        raise InputError(f"{key} is the key that is searched, so it cannot be set too.")
    if seeds := [name for name in swept if name in SEED_KEYS]:
        raise InputError(f"Give one {seeds[0]}, or none: find gives each run the next seed.")
    axes = {name: (base | given)[name] for name in swept}
    if count_runs(axes) > MAX_SEARCHES:
        raise InputError(f"That is over the limit of {MAX_SEARCHES} searches.")
    if not MIN_SEEDS <= max_runs <= MAX_RUNS or not (tolerance is None or tolerance > 0):
        raise InputError(
            f"max_runs must be from {MIN_SEEDS} to {MAX_RUNS:,}, and tolerance above 0."
        )
    cells = list(combinations(axes))
    stored = writable(store).runs()
    makers = [partial(_config_at, base, given | {k: [v] for k, v in c.items()}, key) for c in cells]
    searches = [Search(maker, key, span, tolerance, max_runs, stored) for maker in makers]
    with (
        progress_display(progress) as observer,
        Runner(writable(store), Hardware(jobs, device, client), observer) as runner,
    ):
        run_searches(searches, runner.train, runner.runs_at_once())
    found = list(map(Search.result, searches, cells))
    return found if swept else found[0]
