"""Tries each hypothesis before the lock, because a mistake in it cannot be mended afterwards."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import get_args

import numpy as np

from groklab.config.entries import NAME_KEYS
from groklab.config.keys import KEYS, Settings
from groklab.config.randomness import Stream, random_state
from groklab.errors import InputError, unknown
from groklab.parsing.expressions import QUOTE
from groklab.studies.held_out.sampling import sample_settings
from groklab.studies.hypotheses.line_fit import LineFit
from groklab.studies.hypotheses.measurement import values_of
from groklab.studies.hypotheses.quantities import MEASURED, Quantities
from groklab.studies.hypotheses.statistics import Custom, columns_read_by
from groklab.studies.hypotheses.verdicts import covered_configs
from groklab.studies.protocol.groups import Drawn
from groklab.studies.protocol.schema import Hypothesis, Protocol
from groklab.tasks.generator import PRIMES, Generated

_QUOTED = r"""["']([^"']*)["']"""


def with_stand_ins(protocol: Protocol) -> Protocol:
    """Until the draw, runs from the same sampler take the place of the drawn ones."""
    if not (plan := protocol.prediction and protocol.prediction.draw):
        return protocol
    sampled = sample_settings(random_state(Stream.SETTINGS, 0), Generated("", "(a+b)%p", PRIMES), 1)
    runs = list(islice(sampled, plan.families * plan.runs_per_family))
    return protocol.with_drawn(dict.fromkeys(get_args(Drawn), runs))


def rehearse(protocol: Protocol) -> None:
    protocol = with_stand_ins(protocol)
    for number, hypothesis in enumerate(protocol.hypotheses, 1):
        try:
            _check_keys(protocol, hypothesis)
            planned = [c.settings for c in covered_configs(protocol, hypothesis)]
            if not planned:
                raise InputError(f"where = {hypothesis.where!r} is true of none of its runs.")
            _check_formulas(hypothesis, planned)
            _check_rule(hypothesis, len(planned))
        except InputError as error:
            raise InputError(f"hypotheses[{number}]: {error}") from None


def _check_keys(protocol: Protocol, hypothesis: Hypothesis) -> None:
    """A formula may name any key that a plug-in could have, so a typo shows only here."""
    known = {*KEYS, *(key for c in protocol.configs_of(hypothesis.runs) for key in c.settings)}
    formulas = re.sub(_QUOTED, "", f"{hypothesis.statistic.describe()} {hypothesis.where}")
    for key in re.findall(rf"\b(?:{'|'.join(NAME_KEYS)})\.\w+", formulas.lower()):
        if key not in known:
            raise unknown("key", key, sorted(known))


def _check_formulas(hypothesis: Hypothesis, planned: Sequence[Settings]) -> None:
    statistic, asked = hypothesis.statistic, set()

    class Watched(Quantities):
        def __call__(self, name: str) -> object:
            asked.add(name)
            return super().__call__(name)

    runs = list(map(Watched, planned))
    if isinstance(statistic, Custom):
        for formula in statistic.columns.values():
            values_of(formula, runs)
    else:
        statistic.measure(runs)
    asked = {name for name in asked if not name.startswith(QUOTE)}
    for key in asked - set(MEASURED) - {key for settings in planned for key in settings}:
        raise InputError(f"none of its runs has {key}.")
    words = {str(value).lower() for settings in planned for value in settings.values()}
    words.update(column.lower() for column in columns_read_by(statistic))
    for word in re.findall(_QUOTED, f"{statistic.describe()} {hypothesis.where}"):
        if word.lower() not in words:
            raise InputError(f"none of its runs has a setting of {word!r}.")
    if isinstance(statistic, LineFit) and (
        len(runs) < 3 or np.ptp(values_of(statistic.x, runs)) == 0
    ):
        raise InputError(f"a fit needs three runs or more, with different values of {statistic.x}.")


def _check_rule(hypothesis: Hypothesis, runs: int) -> None:
    rule, figures = hypothesis.rule, hypothesis.statistic.figures
    if not (rule and figures):
        return
    figure = rule.of or figures[0]
    ranges = {"share": (0, 1), "r2": (0, 1), "spearman": (-1, 1)}
    ranges |= dict.fromkeys(("count", "passing", "right", "counted"), (0, runs))
    if getattr(hypothesis.statistic, "minus", None):
        ranges["share"] = -1, 1
    if figure in ranges and (verdict := rule.verdict_between(*ranges[figure])) != "undecided":
        low, high = ranges[figure]
        raise InputError(
            f"the {figure} lies between {low} and {high}, so the rule {rule.describe(figure)} "
            f"always {verdict}."
        )
