"""Shows a sweep's progress on stderr: a live bar in a terminal or notebook, and lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console

from groklab.config.schema import Config
from groklab.report.predictions import chance_text
from groklab.runs.checkpoint import Checkpoint
from groklab.sweeps.progress import Observer, Progress
from groklab.tasks.build import is_dataset
from groklab.theories.answering.forecasting import forecast_of

SECONDS_BETWEEN_LINES = 10
FORECAST_AFTER_SECONDS = 8


def _forecast(config: Config, at: Checkpoint) -> list[str]:
    """For a long run on a table, which is what the forecaster was fitted to."""
    if at.seconds < FORECAST_AFTER_SECONDS or is_dataset(config.task):
        return []
    found = forecast_of(at.trace, config.settings, at.step)
    if found.observed or found.warnings or found.probability is None:
        return []
    return [f"t_gen ≈ {found.t_gen:,} ({chance_text(found.probability)} within the budget)"]


def _describe(progress: Progress) -> str:
    parts = [f"{progress.done}/{progress.total} runs"]
    if len(progress.active) == 1:
        config, at = progress.active[0]
        accuracies = at.trace["train_acc"][-1], at.trace["test_acc"][-1]
        parts.append("step {:,}, train {:.0%}, test {:.0%}".format(at.step, *accuracies))
        parts += _forecast(config, at)
    left = progress.seconds_left()
    if left:
        parts.append(
            f"{'about' if progress.done else 'up to'} {timedelta(seconds=round(left))} left"
        )
    return ", ".join(parts)


@contextmanager
def progress_display(enabled: bool = True, verb: str = "Training") -> Iterator[Observer]:
    console = Console(stderr=True, highlight=False, quiet=not enabled)
    live = console.is_terminal or console.is_jupyter
    columns = rich.progress.SpinnerColumn(), rich.progress.BarColumn(20), "{task.description}"
    bar = rich.progress.Progress(*columns, console=console, transient=True)
    task = bar.add_task("")
    last_line: float | None = None
    told = False

    def show(progress: Progress) -> None:
        nonlocal last_line, told
        if last_line is None:
            console.print(f"{verb} {progress.total:,} run(s) on {progress.hardware}.")
            last_line = time.monotonic()
        if progress.done == progress.total and progress.continued and not told:
            console.print(f"{progress.continued:,} run(s) continued from an earlier state.")
            told = True
        if live:
            bar.start()
            bar.update(task, total=progress.total, completed=progress.done)
            bar.update(task, description=_describe(progress))
        elif time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            console.print(_describe(progress))
            last_line = time.monotonic()

    try:
        yield show
    finally:
        if live:
            bar.stop()


def counter_display(enabled: bool) -> Callable[[int, int], None]:
    """A line now and then, for work that is usually quick."""
    console, last_line = Console(stderr=True, highlight=False, quiet=not enabled), 0.0

    def show(done: int, total: int) -> None:
        nonlocal last_line
        last_line = last_line or time.monotonic()
        if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            console.print(f"Measured {done:,} of {total:,} networks.")
            last_line = time.monotonic()

    return show
