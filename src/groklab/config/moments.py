"""The steps at which a run is looked at, such as "0,500,gen" or "log"."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from groklab.config.fields import WEIGHT_MILESTONES
from groklab.errors import InputError

PER_DECADE = 12
MAX_MOMENTS = 2000

When = int | str | Iterable[int | str]

_WORD = re.compile(r"(\d{1,12})(?:\.0*)?|log(?::([1-9]\d{0,2}))?|every:([1-9]\d{0,11})")


@dataclass(frozen=True)
class Moments:
    steps: frozenset[int] = frozenset()
    milestones: frozenset[str] = frozenset()
    per_decade: int = 0
    every: int = 0
    is_lenient: bool = False  # whether those that a run does not reach are passed over

    @classmethod
    def of(cls, when: When) -> Self:
        """A series comes with step 0 and the milestones."""
        is_list = isinstance(when, Iterable) and not isinstance(when, str)
        text = ",".join(map(str, when)) if is_list else str(when)  # type: ignore[arg-type]
        words = {word.removeprefix("t_") for word in text.lower().replace(",", " ").split()}
        milestones, steps = words.intersection(WEIGHT_MILESTONES), set()
        per_decade = every = 0
        for word in sorted(words - milestones) if words else [text]:
            if not (match := _WORD.fullmatch(word)):
                raise InputError(
                    f"{word!r} is not a moment of a run. Give a step; mem, gen or end; "
                    "log, or log:N for N steps a decade; or every:N."
                )
            step, density, gap = match.groups()
            steps.add(int(step or 0))
            every = int(gap or every)
            per_decade = per_decade if step or gap else int(density or PER_DECADE)
        is_series = bool(per_decade or every)
        milestones.update(WEIGHT_MILESTONES if is_series else ())
        return cls(frozenset(steps), frozenset(milestones), per_decade, every, is_series)

    def steps_up_to(self, last: int) -> list[int]:
        """Without the milestones. A longer run's steps begin with a shorter one's."""
        spaced = range(0, last + 1, self.every) if self.every else ()
        powers = range(math.ceil(self.per_decade * math.log10(last + 1)))
        if len(self.steps) + len(spaced) + len(powers) > MAX_MOMENTS:
            raise InputError(f"That is over the limit of {MAX_MOMENTS:,} moments of one run.")
        steps = {*self.steps, *spaced, *(round(10 ** (k / self.per_decade)) for k in powers)}
        return sorted(step for step in steps if step <= last)
