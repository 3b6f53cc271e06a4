"""Runs and cells as rows of text, for the terminal and for reports."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from groklab.runs.cells import (
    cell_settings,
    group_into_cells,
    sort_key,
    summarise_cell,
    varying_keys,
)
from groklab.runs.run import IMPORTED, SHORT_ID, Run

MISSING = "–"


class TextTable(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def text_of(value: Any) -> str:
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)


def quantity_text(name: str, value: float | None) -> str:
    """Steps (t_...) as whole numbers, and norms to one decimal."""
    if value is None:
        return MISSING
    if name.startswith("t_"):
        return f"{value:,.0f}"
    return f"{value:.1f}" if 1 <= value < 1e5 else f"{value:.3g}"


def short_key(key: str) -> str:
    """A key without its section, unless the section is what says most."""
    section, _, name = key.rpartition(".")
    if section == "intervention" and name in ("norm", "decay"):
        return f"{'held' if name == 'norm' else 'later'}_{name}"
    return section if name in ("name", "kind") else name


def settings_text(settings: Mapping[str, Any]) -> str:
    return " ".join(f"{short_key(k)}={text_of(v)}" for k, v in settings.items() if v is not None)


def _mean_and_spread(name: str, summary: Mapping[str, Any]) -> str:
    mean, spread = quantity_text(name, summary[name]), summary[f"{name}_sd"]
    if spread is None:
        return mean
    return f"{mean} ± {spread:,.0f}" if name.startswith("t_") else f"{mean} ± {spread:.1f}"


def cell_table(
    runs: Sequence[Run], averaged: Sequence[str] = ("t_mem", "t_gen", "w_peak", "w_gen")
) -> TextTable:
    cells = [(keys, summarise_cell(members)) for keys, members in group_into_cells(runs)]
    failures = [name for name in ("diverged", "crashed") if any(s[name] for _, s in cells)]
    counts = ["runs", "censored", *failures]
    rows = [
        [
            *map(text_of, keys.values()),
            *(str(summary[name]) for name in counts),
            *(_mean_and_spread(name, summary) for name in averaged),
        ]
        for keys, summary in cells
    ]
    note = "Mean ± standard deviation over the runs that reached each milestone."
    if any(summary["censored"] and summary["generalised"] for _, summary in cells):
        note += " A censored run ran out of steps, so its cell's t_gen is an underestimate."
    return TextTable([*map(short_key, varying_keys(runs)), *counts, *averaged], rows, note)


def run_table(runs: Sequence[Run]) -> TextTable:
    keys = [*varying_keys(runs), "seed"]
    milestones = ["t_mem", "t_gen", "w_gen"]
    described = [(list(map(cell_settings(run).get, keys)), run) for run in runs]
    rows = [
        [
            run.id[:SHORT_ID],
            *map(text_of, values),
            status_text(run),
            *(quantity_text(name, getattr(run, name)) for name in milestones),
        ]
        for values, run in sorted(described, key=lambda pair: sort_key(pair[0]))
    ]
    return TextTable(["id", *map(short_key, keys), "status", *milestones], rows)


def status_text(run: Run) -> str:
    text = f"{run.status}, then collapsed" if run.collapsed else run.status
    marks = [IMPORTED] * (run.engine == IMPORTED) + ["in epochs"] * (run.time_unit == "epoch")
    return f"{text} ({', '.join(marks)})" if marks else text
