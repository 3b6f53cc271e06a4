"""The files that go with a report's figure: a PDF, and its data."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from groklab.report.blocks import (
    Picture,
)
from groklab.report.figures import save_figure
from groklab.runs.export import export_table
from groklab.runs.run import SHORT_ID, Run, traces_of
from groklab.studies.documents import Document
from groklab.studies.protocol.schema import Hypothesis

if TYPE_CHECKING:
    import pandas as pd


def curve_data(runs: Sequence[Run]) -> pd.DataFrame:
    import pandas as pd

    def table(run: Run) -> pd.DataFrame:
        traces = {id(trace): pd.DataFrame(trace) for trace in traces_of(run).values()}
        return pd.concat(traces.values()).groupby("step").last()

    return pd.concat({run.id[:SHORT_ID]: table(run) for run in runs}, names=["id"]).reset_index()


def fit_data(panels: Sequence[tuple[Hypothesis, Document]]) -> pd.DataFrame:
    import pandas as pd

    return pd.DataFrame({"hypothesis": r["name"], **run} for _, r in panels for run in r["runs"])


def with_files(picture: Picture, report: Path, name: str) -> Picture:
    """Writes it as a PDF, with its data, and links to both."""
    figure, links = picture.draw(), {"PDF": f"figures/{name}.pdf", "data": "results.json"}
    save_figure(figure, report / links["PDF"])
    figure.set_layout_engine("none")  # laying it out is most of the time that a figure takes
    if picture.data:
        links["data"] = f"figures/{name}.csv"
        export_table(picture.data, report / links["data"])
    return picture._replace(draw=lambda: figure, links=links)
