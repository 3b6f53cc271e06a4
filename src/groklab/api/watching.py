"""Snapshots and measures that are asked for along with training. They are no part of a run's id."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from groklab.config.moments import Moments, When
from groklab.config.schema import Config
from groklab.engine.choosing import starting_network
from groklab.networks.registry import measured, require_measures
from groklab.report.progress import counter_display, progress_display
from groklab.runs.run import Run
from groklab.sweeps.measuring import measure_runs
from groklab.sweeps.pools import Hardware
from groklab.sweeps.replaying import Snapshots, replayer, steps_of


@dataclass(frozen=True)
class Watch:
    moments: Moments
    measures: Sequence[str]

    @classmethod
    def of(cls, snapshots: When | None, measures: str | Iterable[str]) -> Self | None:
        given = [measures] if isinstance(measures, str) else measures
        names = [name.strip().lower() for text in given for name in str(text).split(",")]
        require_measures(names)
        if snapshots is None and not names:
            return None
        moments = Moments.of("log" if snapshots is None else snapshots)
        if names:  # a measure may look at the final network
            moments = replace(moments, milestones=moments.milestones | {"end"})
        return cls(replace(moments, is_lenient=True), names)

    def applied_to(self, configs: Sequence[Config]) -> list[Config]:
        self.moments.steps_up_to(max(config.train.steps for config in configs))  # may be too many
        if self.measures and 0 in self.moments.steps and not configs[0].task.failure:
            start = starting_network(configs[0])
            for name in self.measures:
                measured(name, start)  # so that a mistake shows before the training
        return [config.changed(snapshots=self.moments) for config in configs]

    def complete(self, runs: Iterable[Run], hardware: Hardware, progress: bool) -> None:
        """A run that was stored or continued lacks some snapshots, and is replayed for them."""
        finished = [run for run in runs if run.status != "crashed"]
        with progress_display(progress, "Replaying") as observer:
            wanted = {Snapshots(run): steps_of(run, self.moments) for run in finished}
            with replayer(hardware, observer, keeps_all=True) as replay:
                replay.fetch(wanted)
            count = counter_display(progress)
            if self.measures:
                list(measure_runs(finished, self.measures, self.moments, hardware, observer, count))
