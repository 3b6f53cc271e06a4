"""The entry point: gathers the commands, and turns failures into one message and an exit code."""

import gc
import signal
import sys
from importlib.metadata import version
from typing import Annotated

from typer import Exit, Option, Typer

from groklab.cli import analysis, catalogue, importing, prediction, runs, studies, training
from groklab.cli.output import tell
from groklab.errors import GroklabError, InputError

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (training, runs, importing, analysis, studies, prediction, catalogue):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("groklab"))
        raise Exit


@app.callback()
def groklab(
    _: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A laboratory for grokking: a network fits its training set, and generalises much later."""


def main() -> None:
    # A batch scheduler ends a job with SIGTERM. Treat it as Ctrl-C, which saves checkpoints.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # a listing makes many objects and no cycles
    try:
        app(prog_name="groklab")
    except GroklabError as error:
        tell(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        tell(f"Error: {error.filename or 'groklab'}: {error.strerror or error}.")
        sys.exit(1)
