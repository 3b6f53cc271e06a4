"""Grokking curves: accuracy, loss, weight norm and any progress measures, against the step."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from groklab.errors import InputError
from groklab.report.figures import literal, new_figure, ordered_colours, tidy
from groklab.report.text import settings_text
from groklab.runs.cells import group_into_cells
from groklab.runs.run import Run, columns_of
from groklab.runs.trace import Trace, logged

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PLOTTED_RUNS = 1000
MAX_LEGEND_CELLS = 24
LEGEND_CHARACTERS = 120
COLUMNS = 3
BAND_POINTS = 400


class Panel(NamedTuple):
    label: str
    solid: str
    dashed: str | None = None
    logarithmic: bool = False


_PANELS = (
    Panel("accuracy", "test_acc", "train_acc"),
    Panel("loss", "test_loss", "train_loss", True),
    Panel("weight norm", "weight_norm"),
    Panel("restricted loss (dashed: excluded)", "restricted_loss", "excluded_loss", True),
    Panel("Fourier concentration", "fourier_concentration"),
    Panel("spectral entropy", "spectral_entropy"),
)


def seed_band(traces: Sequence[Trace], key: str) -> np.ndarray:
    """Steps, and the seeds' lowest, median and highest values.

    A run that has stopped keeps its last value, or the band would follow the slow seeds alone.
    """
    curves = [curve for curve in (logged(trace, key) for trace in traces) if len(curve[0])]
    if not curves:
        return np.empty((4, 0))
    steps = np.unique(np.concatenate([curve[0] for curve in curves]))
    steps = steps[np.unique(np.geomspace(1, len(steps), BAND_POINTS * 10).round().astype(int) - 1)]
    values = [np.interp(steps, *curve) for curve in curves]
    return np.array([steps, *np.quantile(values, [0, 0.5, 1], axis=0)])


def _draw_cell(
    axes: Axes, panel: Panel, runs: list[tuple[Run, Trace]], colour: Any, bands: bool
) -> None:
    styles: dict[str | None, dict[str, Any]] = {
        panel.dashed: {"linewidth": 0.8, "linestyle": "--", "alpha": 0.7},
        panel.solid: {"linewidth": 1.2},
    }
    for key in filter(None, styles):
        if bands:
            steps, low, middle, high = seed_band([trace for _, trace in runs], key)
            axes.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
        for curve in [(steps, middle)] if bands else [logged(trace, key) for _, trace in runs]:
            axes.plot(*curve, color=colour, **styles[key])
    for run, trace in runs:
        steps, values = logged(trace, panel.solid)
        if run.t_gen is not None and len(steps):
            at_gen = np.interp(run.t_gen, steps, values)
            axes.plot(run.t_gen, at_gen, "o", color=colour, markersize=5, mec="white", zorder=3)


def curves_figure(runs: Sequence[Run], *, bands: bool = False) -> Figure:
    """A colour per cell, a line per seed or a band, and a dot where each run generalises."""
    from matplotlib.lines import Line2D

    if len(runs) > MAX_PLOTTED_RUNS:
        raise InputError(
            f"{len(runs):,} runs are over the limit of {MAX_PLOTTED_RUNS:,} for one figure. "
            "Choose some with key=value filters."
        )
    traces = {run.id: columns_of(run) for run in runs}
    keys = {key for trace in traces.values() for key in trace}
    panels = [panel for panel in _PANELS if keys & {panel.solid, panel.dashed}]
    cells = group_into_cells(runs)
    colours = ordered_colours(len(cells))
    legend = [
        Line2D([], [], color="0.3", linestyle="--", label="train"),
        Line2D([], [], color="0.3", label="test"),
        Line2D([], [], color="0.3", marker="o", linestyle="", label="generalises"),
    ]
    if 1 < len(cells) <= MAX_LEGEND_CELLS:
        for (settings, _), colour in zip(cells, colours, strict=True):
            label = literal(textwrap.shorten(settings_text(settings), LEGEND_CHARACTERS))
            legend.append(Line2D([], [], color=colour, linewidth=3, label=label))
    longest = max(len(str(line.get_label())) for line in legend)
    legend_columns = max(1, LEGEND_CHARACTERS // (longest + 6))
    rows = math.ceil(len(panels) / COLUMNS)
    figure = new_figure(11, 3.4 * rows + 0.23 * math.ceil(len(legend) / legend_columns))
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, min(COLUMNS, len(panels)), number)
        for (_, members), colour in zip(cells, colours, strict=True):
            _draw_cell(axes, panel, [(run, traces[run.id]) for run in members], colour, bands)
        axes.set_xscale("log", nonpositive="mask")
        if panel.logarithmic:
            axes.set_yscale("log", nonpositive="mask")
        tidy(axes, " or ".join(sorted({run.time_unit for run in runs})), panel.label)
    if panels[0] is _PANELS[0]:
        figure.axes[0].set_ylim(-0.02, 1.02)
    figure.legend(handles=legend, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure
