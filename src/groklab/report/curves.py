"""Grokking curves: accuracy, loss and weight norm against the step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from groklab.errors import InputError
from groklab.report.figures import literal, new_figure, ordered_colours, tidy
from groklab.report.text import settings_text
from groklab.runs.cells import group_into_cells
from groklab.runs.run import Run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PLOTTED_RUNS = 1000
MAX_LEGEND_CELLS = 24
LEGEND_CHARACTERS = 120

_PANELS = {
    "accuracy": ("test_acc", "train_acc"),
    "loss": ("test_loss", "train_loss"),
    "weight norm": ("weight_norm", None),
}


def _draw_run(panels: Sequence[Axes], run: Run, colour: Any) -> None:
    trace = run._columns
    steps = list(trace["step"])
    for axes, (solid, dashed) in zip(panels, _PANELS.values(), strict=True):
        axes.plot(steps, trace[solid], color=colour, linewidth=1.2)
        if dashed:
            axes.plot(steps, trace[dashed], color=colour, linewidth=0.8, linestyle="--", alpha=0.7)
        if run.t_gen is not None:
            at_gen = trace[solid][steps.index(run.t_gen)]
            axes.plot(run.t_gen, at_gen, "o", color=colour, markersize=5, mec="white", zorder=3)


def curves_figure(runs: Sequence[Run]) -> Figure:
    """A colour per cell, a line per seed, and a dot where each run generalises."""
    from matplotlib.lines import Line2D

    runs = [run for run in runs if run.status != "crashed"]
    if not runs:
        raise InputError("There are no runs to plot. `groklab runs` lists what the store holds.")
    if len(runs) > MAX_PLOTTED_RUNS:
        raise InputError(
            f"{len(runs):,} runs are over the limit of {MAX_PLOTTED_RUNS:,} for one figure. "
            "Choose some with key=value filters."
        )
    figure = new_figure(11, 4.1)
    panels = figure.subplots(1, len(_PANELS), sharex=True)
    cells = group_into_cells(runs)
    legend = [
        Line2D([], [], color="0.3", linestyle="--", label="train"),
        Line2D([], [], color="0.3", label="test"),
        Line2D([], [], color="0.3", marker="o", linestyle="", label="generalises"),
    ]
    for (settings, members), colour in zip(cells, ordered_colours(len(cells)), strict=True):
        for run in members:
            _draw_run(panels, run, colour)
        if 1 < len(cells) <= MAX_LEGEND_CELLS:
            label = literal(settings_text(settings))
            legend.append(Line2D([], [], color=colour, linewidth=3, label=label))
    for axes, name in zip(panels, _PANELS, strict=True):
        axes.set_xscale("log", nonpositive="mask")
        tidy(axes, "step", name)
    panels[0].set_ylim(-0.02, 1.02)
    panels[1].set_yscale("log", nonpositive="mask")
    longest = max(len(str(line.get_label())) for line in legend)
    columns = max(1, LEGEND_CHARACTERS // (longest + 6))
    figure.legend(handles=legend, loc="outside lower center", ncols=columns, frameon=False)
    return figure
