"""groklab predict and theories."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from groklab.api import prediction as api
from groklab.cli.options import AsJson, Specs, StorePath
from groklab.cli.output import print_json, print_table, tell
from groklab.report.predictions import prediction_text
from groklab.report.scores import (
    constants_table,
    family_table,
    ladder_table,
    leaderboard_table,
)
from groklab.runs.run import Run
from groklab.runs.store import DEFAULT_STORE, Store
from groklab.runs.tables import TextTable
from groklab.theories.answering.shipped import shipped
from groklab.theories.registry import all_theories

app = Typer()
theories = Typer(no_args_is_help=True)
app.add_typer(theories, name="theories", help="Fit and compare predictors of the grokking step.")

Stores = Annotated[
    list[Path] | None, Option("--store", metavar="DIR", help="Runs to fit on. May be repeated.")
]


def _runs_in(stores: list[Path]) -> list[Run]:
    return [run for path in stores for run in Store(path).runs()]


@app.command()
def predict(
    specs: Specs = None,
    theory: Annotated[
        str | None, Option(metavar="NAME", help="One from `groklab theories list`.")
    ] = None,
    probe: Annotated[
        bool, Option("--probe", help="Train the run's first 200 steps, and predict from them.")
    ] = False,
    pilot: Annotated[
        bool, Option("--pilot", help="Train a run of a tenth of the cost, and predict from it.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    as_json: AsJson = False,
) -> None:
    """Predict the grokking step from a config. Only --probe and --pilot train anything."""
    prediction = api.predict(*specs or [], theory=theory, probe=probe, pilot=pilot, store=store)
    if as_json:
        print_json(prediction.to_dict())
    else:
        print(prediction_text(prediction))


@theories.command("list")
def list_theories(as_json: AsJson = False) -> None:
    """List the theories, with their formulas and sources."""
    if as_json:
        return print_json([theory.summary() for theory in all_theories().values()])
    rows = [[t.name, t.tier, f"{t.formula}\n{t.source}\n"] for t in all_theories().values()]
    return print_table(TextTable(["theory", "tier", "formula and source"], rows), wrap=True)


@theories.command()
def fit(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Default: cycle3-law.")] = None,
    stores: Stores = None,
    as_json: AsJson = False,
) -> None:
    """Fit one theory to stored runs (./runs by default)."""
    summary = api.fit_theory(
        name or shipped()["defaults"]["config"], _runs_in(stores or [DEFAULT_STORE])
    ).summary
    if as_json:
        return print_json(summary)
    print(f"{summary['theory']}: {summary['formula']}\n")
    print_table(constants_table(summary["fit"]))
    for key, title in (("in_sample", "In sample"), ("leave_one_family_out", "One family left out")):
        if summary[key]["n"]:
            print(f"\n{title}")
            print_table(ladder_table(summary[key]))
            print_table(family_table(summary[key]))
    return None


@theories.command()
def compare(
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="Default: all.")] = None,
    stores: Stores = None,
    as_json: AsJson = False,
) -> None:
    """Print the leaderboard: the shipped one, or with --store, one fitted to those runs."""
    entries = api.leaderboard_entries(_runs_in(stores) if stores else None, names)
    if as_json:
        print_json(entries)
    else:
        print_table(leaderboard_table(entries))
    if not stores:
        tell(f"From the study {shipped()['study']}. Pass --store DIR to score your own runs.")
