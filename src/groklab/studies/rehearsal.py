"""Tries each hypothesis before the lock, because a mistake in it cannot be mended afterwards."""

import re
from collections.abc import Sequence

import numpy as np

from groklab.config.keys import Settings, flatten
from groklab.errors import InputError
from groklab.studies.protocol import Hypothesis, Protocol
from groklab.studies.quantities import MEASURED, Quantities
from groklab.studies.statistics import Custom, Fit, values_of
from groklab.studies.verdicts import covered_configs

MAX_RUNS = 20_000  # that a draw can give


def rehearse(protocol: Protocol) -> None:
    for number, hypothesis in enumerate(protocol.hypotheses, 1):
        try:
            planned = [flatten(c.resolved()) for c in covered_configs(protocol, hypothesis)]
            if not planned and any(protocol.runs[name].drawn for name in hypothesis.runs):
                _check_rule(hypothesis, MAX_RUNS)
                continue
            if not planned:
                raise InputError(f"where = {hypothesis.where!r} is true of none of its runs.")
            _check_formulas(hypothesis, planned)
            _check_rule(hypothesis, len(planned))
        except InputError as error:
            raise InputError(f"hypotheses[{number}]: {error}") from None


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
    for key in asked - set(MEASURED) - {key for settings in planned for key in settings}:
        raise InputError(f"none of its runs has {key}.")
    words = {value for settings in planned for value in settings.values()}
    for word in re.findall(r"""["']([^"']*)["']""", f"{statistic.describe()} {hypothesis.where}"):
        if word.lower() not in words:
            raise InputError(f"none of its runs has a setting of {word!r}.")
    if isinstance(statistic, Fit) and (len(runs) < 3 or np.ptp(values_of(statistic.x, runs)) == 0):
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
