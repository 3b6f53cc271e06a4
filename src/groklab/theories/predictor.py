"""The seam between a theory's terms and its answers: something fitted, which gives an Outlook."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

from groklab.errors import InputError
from groklab.theories.theory import Terms, Theory

if TYPE_CHECKING:
    from groklab.theories.fitting.reading import Reading
    from groklab.theories.inputs import Inputs


class TooFewRunsError(InputError):
    """A predictor cannot be fitted to these runs."""


class Outlook(NamedTuple):
    """A distribution over t_gen, of which "never" is one outcome."""

    t_gen: float  # the median, if it generalises
    chance: Callable[[float], float] | None = None  # of generalising within so many steps
    interval: Sequence[float] | None = None  # 80%, in dex around t_gen, if it is this run's own
    critical_fraction: float | None = None  # below it, the run more likely never generalises
    warnings: Sequence[str] = ()


class Predictor(Protocol):
    """A dataclass of plain data, which a freeze stores as JSON and `cls(**stored)` restores."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    max_folds: ClassVar[int]  # how often it can afford to be refitted, to cross-validate it

    @property
    def typical(self) -> Mapping[str, float]:
        """Each term in a typical fitted run."""

    @classmethod
    def fitted(cls, theory: Theory, readings: Sequence[Reading]) -> Self: ...

    def log_step(self, theory: Theory, terms: Terms) -> float: ...

    def outlook(self, theory: Theory, terms: Terms, inputs: Inputs) -> Outlook:
        """Raises Refusal."""


@dataclass(frozen=True, kw_only=True)
class LearnedTheory(Theory):
    """Its terms go to a predictor of its own, where a plain Theory's go to its law."""

    predictor: type[Predictor]
    law: Any = None
