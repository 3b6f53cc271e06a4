"""The record of one run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from groklab.config.keys import OPTIONS, Settings, flatten, to_config
from groklab.config.schema import Config
from groklab.runs.checkpoint import Checkpoint
from groklab.runs.outcome import Outcome, blew_up
from groklab.runs.trace import TRACE_KEYS, Trace, trace_to_json

if TYPE_CHECKING:
    import pandas as pd

SHORT_ID = 12
IMPORTED = "imported"

TimeUnit = Literal["step", "epoch"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Run(Outcome):
    """A run's config, outcome and provenance. Its trace is read when first asked for."""

    id: str
    config: dict[str, Any]
    seconds: float | None = None
    engine: str | None = None
    time_unit: TimeUnit = "step"
    error: str | None = None
    lock: str | None = None  # the hash of the lock that registered this run, if one did
    provenance: dict[str, Any]
    _load_trace: Callable[[], Trace] = field(compare=False)

    @property
    def trace(self) -> pd.DataFrame:
        """A row per logged step."""
        import pandas as pd

        return pd.DataFrame(self._columns)

    def to_dict(self, *, trace: bool = False) -> dict[str, Any]:
        """The run as `--json` prints it."""
        record = {name: getattr(self, name) for name in RUN_FIELDS}
        return record | {"trace": trace_to_json(self._columns)} if trace else record

    def with_thresholds(self, mem: float | None = None, gen: float | None = None) -> Self:
        """The same run, with its milestones read off the trace again."""
        given = {"train.mem_threshold": mem, "train.gen_threshold": gen}
        chosen = {key: self._settings[key] if v is None else v for key, v in given.items()}
        train = to_config(chosen).train
        if self.status == "crashed":
            return self
        trace = self._columns
        diverged = self.status == "diverged" if self.engine == IMPORTED else blew_up(trace)
        outcome = Outcome.of(trace, train.mem_threshold, train.gen_threshold, diverged)
        return replace(self, **vars(outcome))

    @cached_property
    def _settings(self) -> Settings:
        return flatten(self.config)

    def _setting(self, key: str) -> Any:
        """An option that the config leaves out is off. Any other missing key gives None."""
        return self._settings.get(key, OPTIONS.get(key))

    @property
    def _columns(self) -> Trace:
        return self._load_trace()

    def __repr__(self) -> str:
        return f"<Run {self.id[:SHORT_ID]} {self.status} t_mem={self.t_mem} t_gen={self.t_gen}>"


RUN_FIELDS = tuple(
    dict.fromkeys(["id", "config", *(f.name for f in fields(Run) if not f.name.startswith("_"))])
)


def now() -> dict[str, str]:
    return {"time": datetime.now(UTC).isoformat(timespec="seconds")}


def finished_run(config: Config, end: Checkpoint, lock: str | None = None) -> Run:
    thresholds = config.train.mem_threshold, config.train.gen_threshold
    outcome = Outcome.of(end.trace, *thresholds, blew_up(end.trace))
    return Run(
        **vars(outcome),
        id=config.id,
        config=config.resolved(),
        seconds=round(end.seconds, 4),
        engine=end.provenance["engine"],
        lock=lock,
        provenance=end.provenance | now(),
        _load_trace=lambda: end.trace,
    )


def crashed_run(config: Config, error: str) -> Run:
    return Run(
        status="crashed",
        id=config.id,
        config=config.resolved(),
        error=error,
        provenance=now(),
        _load_trace=lambda: dict.fromkeys(TRACE_KEYS, ()),
    )
