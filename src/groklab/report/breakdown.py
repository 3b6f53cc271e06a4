"""The part of a report that splits a frozen predictor's score by set, model and data."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from groklab.report.blocks import Block, Heading, Picture
from groklab.report.figures import literal, new_figure, tidy
from groklab.report.scores import WITHIN, rivals_table, share_text
from groklab.runs.tables import TextTable
from groklab.studies.documents import Document
from groklab.theories.scoring.breakdown import LATE_CUT
from groklab.theories.scoring.views import BASELINES, VIEWS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORECASTS = {name: view.label for name, view in VIEWS.items()} | BASELINES


def _chance_texts(row: Document) -> list[str]:
    found = row["calibration"] or {}
    figures = row["interval_coverage"], found.get("brier"), found.get("brier_of_base_rate")
    return list(map(share_text, figures))


def part_table(rows: Document) -> TextTable:
    theories = list(next(iter(rows.values()))["shares"])
    cells = [
        [label, str(row["n"]), str(row["n_generalised"])]
        + [share_text(row["shares"][name]) for name in theories]
        + [share_text(row["ceiling"]), *_chance_texts(row)]
        for label, row in rows.items()
    ]
    header = ["", "runs", "generalised", *theories, "ceiling", "80% covers", "Brier", "base rate's"]
    return TextTable(header, cells, f"Shares of generalised runs {WITHIN}. A refusal is a miss.")


def calibration_figure(rows: Document) -> Figure:
    figure = new_figure(11, 4.2)
    chances, intervals = figure.subplots(1, 2)
    chances.plot([0, 1], [0, 1], color="0.6", linewidth=0.8)
    intervals.axvline(0.8, color="0.2", linewidth=0.8, zorder=3)
    for number, (label, row) in enumerate(rows.items()):
        given, came, sizes = zip(
            *((b["predicted"], b["observed"], b["n"]) for b in row["calibration"]["bins"]),
            strict=True,
        )
        chances.plot(given, came, color=f"C{number}", linewidth=0.8, label=literal(label))
        chances.scatter(given, came, [3 * size for size in sizes], f"C{number}", alpha=0.7)
        name = f"{literal(label)} ({row['n_generalised']})"
        intervals.barh(name, row["interval_coverage"] or 0, color=f"C{number}", zorder=2)
    chances.legend(frameon=False, fontsize="small")
    intervals.set(xlim=(0, 1))
    tidy(chances, "chance given", "share that generalised")
    tidy(intervals, "share inside the 80% interval", "")
    return figure


def forecast_table(scores: Document) -> TextTable:
    rows = [
        [label, share_text(own["share"]), share_text(own["share_late"]), *_chance_texts(own)]
        for label, own in ((label, scores[key]) for key, label in _FORECASTS.items())
    ]
    note = (
        f"Shares {WITHIN}, of {scores['config']['n']} cuts of {scores['config']['runs']} runs "
        "that generalised. Runs are cut at 100·2^(k/2) steps while test accuracy is under a half. "
        f"The {scores['config']['n_late']} late cuts are those from step {LATE_CUT:,}. "
        "The Brier score is over the cuts of all runs."
    )
    return TextTable(
        ["from", "share", "late cuts", "80% covers", "Brier", "base rate's"], rows, note
    )


def breakdown_blocks(results: Document) -> Iterator[Block]:
    for name, scores in results.get("scores_by_set", {}).items():
        yield Heading(f"The set {name} alone", 3)
        yield rivals_table(scores)
    for part, rows in results.get("scores_by_part", {}).items():
        yield Heading(f"By {part}", 3)
        yield part_table(rows)
        yield Picture(
            partial(calibration_figure, rows),
            "Left: the chance of generalising within the budget, with a point's area for its runs. "
            "Right: coverage, with the number of runs that generalised. In both, the thin straight "
            "line is perfect calibration.",
        )
    if scores := results.get("forecast_scores"):
        yield Heading("Forecasts from the start of a curve", 3)
        yield forecast_table(scores)
