"""An outcome against a setting: a point for each run, and a line that allows for censoring."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from groklab.analysis.censored import ABOVE, BELOW, EXACT, fit_line
from groklab.config.keys import WATCHING_KEYS
from groklab.errors import InputError
from groklab.report.figures import (
    COLOURS,
    literal,
    new_figure,
    ordered_colours,
    plain_log_ticks,
    tidy,
)
from groklab.runs.cells import cell_settings, distinct_in_order, sort_key, varying_keys
from groklab.runs.run import Run, setting_of
from groklab.runs.tables import settings_text, text_of
from groklab.studies.hypotheses.formulas import names_in
from groklab.studies.hypotheses.line_fit import bounded_values
from groklab.studies.hypotheses.measurement import values_of
from groklab.studies.hypotheses.quantities import QUANTITIES, Quantities
from groklab.sweeps.searching import Boundary
from groklab.tasks.dataset import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ON_SCREEN = 5.5  # inches
MAX_SERIES = 12
MARKERS = {EXACT: "o", ABOVE: "^", BELOW: "v"}


def draw_points(axes: Axes, x: Array, y: Array, sides: Array, colour: Any) -> None:
    """A bound is a hollow triangle that points to the true value."""
    for side, marker in MARKERS.items():
        chosen, face = sides == side, colour if side == EXACT else "none"
        axes.plot(x[chosen], y[chosen], marker, color=colour, mfc=face, markersize=4, alpha=0.8)


def _colours(count: int) -> Sequence[Any]:
    if count > MAX_SERIES:
        raise InputError(
            f"The runs form {count} series, over the limit of {MAX_SERIES} for one figure. "
            "Choose one value of the other keys, with key=value filters."
        )
    return COLOURS[:count] if count <= len(COLOURS) else ordered_colours(count)


def _places(values: Sequence[Any]) -> tuple[Array, list[str]]:
    """Numbers as they are. Otherwise each value's rank, with the label of each rank."""
    if all(type(value) in (int, float) for value in values):
        return np.array(values, float), []
    kinds = distinct_in_order(values)
    return np.array(list(map(kinds.index, values)), float), [literal(text_of(k)) for k in kinds]


def _draw_line(axes: Axes, x: Array, y: Array, sides: Array, is_log: bool, colour: Any) -> str:
    line = fit_line(np.log(x), np.log(y), sides) if is_log else fit_line(x, y, sides)
    if math.isnan(line.slope):
        return "too few runs to fit"
    ends = np.array([x.min(), x.max()])
    axes.plot(ends, line.at(ends, is_log=is_log), color=colour, linewidth=1)
    kind = "log–log" if is_log else "linear"
    text = f"{kind} slope {line.slope:.3g} ± {line.standard_error:.2g}"
    return text.replace("-", "−").replace(" ", "\N{NO-BREAK SPACE}")


def _draw_means(axes: Axes, x: Array, y: Array, colour: Any) -> str:
    axes.plot(np.unique(x), [y[x == at].mean() for at in np.unique(x)], color=colour, linewidth=1)
    return "mean"


def _framed(figure: Figure, legend: dict[str, dict[str, Any]]) -> Figure:
    from matplotlib.lines import Line2D

    width = figure.get_figwidth()
    wrapped = {literal(textwrap.fill(k, int(13 * width))): v for k, v in legend.items() if k}
    lines = sum(label.count("\n") + 1 for label in wrapped)
    figure.set_figheight(0.68 * width + 0.19 * lines)
    if wrapped:
        handles = [Line2D([], [], label=label, markersize=4, **s) for label, s in wrapped.items()]
        figure.legend(handles=handles, loc="outside lower center")
    return figure


def outcome_figure(runs: Sequence[Run], x_formula: str, y_formula: str, width: float) -> Figure:
    """Each is a key, an outcome or a formula. Runs that differ in other keys form series."""
    quantities = [Quantities(run.settings, run) for run in runs]
    x_names = names_in(x_formula, QUANTITIES)
    settings = [setting_of(run, x_formula.strip().lower()) for run in runs]
    is_key = any(value is not None for value in settings)
    x, labels = _places(settings) if is_key else (values_of(x_formula, quantities), [])
    y, sides = bounded_values(y_formula, quantities)
    if not (shown := np.isfinite(x) & np.isfinite(y)).any():
        raise InputError(f"None of these {len(runs)} runs has both {x_formula} and {y_formula}.")
    keys = [key for key in varying_keys(runs) if key not in (*x_names, *WATCHING_KEYS)]
    kinds = [tuple(map(cell_settings(run).get, keys)) for run in runs]
    if labels:  # what follows from the category, as heads do from a model's kind, is no series
        keys = [
            k
            for i, k in enumerate(keys)
            if len({(a, b[i]) for a, b in zip(x, kinds, strict=True)}) > len(labels)
        ]
        kinds = [tuple(map(cell_settings(run).get, keys)) for run in runs]
    series = sorted(set(kinds), key=sort_key)
    is_share = bool(re.search(r"_acc\b|generalised|[<>]", y_formula.lower()))  # no line fits one
    is_log = not is_share and bool((y[shown] > 0).all() and (labels or (x[shown] > 0).all()))

    figure, legend = new_figure(width, width), {}
    axes = figure.subplots()
    for kind, colour in zip(series, _colours(len(series)), strict=True):
        own = shown & [each == kind for each in kinds]
        draw_points(axes, x[own], y[own], sides[own], colour)
        if labels:
            slope = ""
        elif is_share:
            slope = _draw_means(axes, x[own], y[own], colour)
        else:
            slope = _draw_line(axes, x[own], y[own], sides[own], is_log, colour)
        name = settings_text(dict(zip(keys, kind, strict=True)))
        legend[", ".join(filter(None, [name, slope]))] = {"color": colour, "marker": "o"}
    if censored := np.count_nonzero(sides[shown]):
        hollow = {"color": "0.3", "marker": "^", "mfc": "none", "linestyle": ""}
        legend[f"{censored} of {len(runs)} runs censored: a bound"] = hollow
    if not shown.all():
        legend[f"{(~shown).sum()} of {len(runs)} runs have no value"] = {"linestyle": ""}
    plain_log_ticks(axes, ("y" if labels else "xy") * is_log)
    if labels:
        axes.set_xticks(range(len(labels)), labels)
        axes.set_xlim(-0.5, len(labels) - 0.5)
    tidy(axes, literal(x_formula), literal(y_formula))
    return _framed(figure, legend)


def boundary_figure(found: Sequence[Boundary], width: float) -> Figure:
    """Each boundary with its interval, against the first key in which the searches differ."""
    x_key, *others = found[0].settings
    x, labels = _places([boundary.settings[x_key] for boundary in found])
    names = [settings_text({key: each.settings[key] for key in others}) for each in found]
    figure, legend = new_figure(width, width), {}
    axes = figure.subplots()
    for name, colour in zip(dict.fromkeys(names), _colours(len(set(names))), strict=True):
        own = zip(x, found, names, strict=True)
        rows = sorted((at, b.value, *b.interval) for at, b, n in own if n == name and b.interval)
        at, value, low, high = np.array(rows).reshape(-1, 4).T
        style = {"color": colour, "marker": "o", "linestyle": "" if labels else "-"}
        axes.errorbar(
            at, value, [value - low, high - value], markersize=4, capsize=2, lw=1, **style
        )
        legend[name] = style
    legend[f"Bars are {found[0].level:.0%} intervals"] = {"linestyle": ""}
    if missing := sum(boundary.value is None for boundary in found):
        legend[f"{missing} of {len(found)} searches found no boundary"] = {"linestyle": ""}
    if labels or len(set(x)) <= MAX_SERIES // 2:
        axes.set_xticks(sorted(set(x)), labels or None)
    tidy(axes, literal(x_key), literal(f"critical {found[0].key}"))
    return _framed(figure, legend)
