"""Forecasts t_gen from the start of a curve, and from as much of a config as is known.

It is a cure model of the steps that remain, as a multiple of the steps so far. It is fitted with
groups of features hidden at random, so that it does without whichever a log lacks.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count, takewhile
from typing import Any, Self

import numpy as np

from groklab.config.keys import Settings
from groklab.errors import Refusal
from groklab.runs.run import Run, columns_of
from groklab.runs.trace import Curve
from groklab.theories.fitting.cases import Case
from groklab.theories.fitting.reading import read_cases
from groklab.theories.learned.cure_model import CureModel, Search
from groklab.theories.learned.curve_features import Features, curve_features, curves_until
from groklab.theories.learned.field import FIELD, FOLDS, FieldFit, folds_of, weights_of
from groklab.theories.predictor import Outlook
from groklab.theories.theory import Terms

Groups = dict[str, Features]

SEARCH = Search(700, reaches=(8,), ridges=(0.5,), width_features=("has_config", "test_odds"))
# How often each group is shown in the fit.
SHOWN = {
    "test_acc": 1.0,
    "train_acc": 0.92,
    "test_loss": 0.7,
    "train_loss": 0.7,
    "weight_norm": 0.5,
    "steps": 0.85,
    "rates": 0.6,
    "config": 0.42,
}
SHOWINGS = 2  # of each cut
CONFIG_TERMS = ("attention", "symmetry", "fraction", "size", "slow_beta2", "in_batches", "gap")
HORIZON = 300  # times the steps so far. Any later counts as never
UNLIKE = "This curve is unlike those that the forecaster was fitted to, so its answer is a guess."


def cut_steps(run: Run, first: float = 100) -> Iterator[int]:
    """They are the same for every run: a cut at a share of t_gen would give it away."""
    steps = (round(first * 2 ** (half / 2)) for half in count())
    return takewhile(lambda step: step < (run.t_gen or run.steps), steps)


def config_group(fit: FieldFit, terms: Terms) -> Features:
    """What the config alone says."""
    spread = fit.spread(terms)
    own = {"expected": spread.location, "expected_ever": spread.ever}
    return own | {name: terms[name] for name in CONFIG_TERMS}


def groups_of(
    curves: Mapping[str, Curve], settings: Settings | None, config: Features | None
) -> Groups:
    """`settings` are None for a log that counts epochs, whose steps are not known."""
    groups, at = curve_features(curves), math.log10(curves["test_acc"][0][-1])
    if settings is None:
        return groups
    groups["steps"] = {"steps": at}
    lr, decay = settings.get("optimizer.lr"), settings.get("optimizer.weight_decay")
    if lr and decay is not None and settings.get("optimizer.name", "adamw") == "adamw":
        moved = at + math.log10(lr)
        groups["rates"] = {"moved": moved, "clocks": moved + math.log10(max(decay, 0.01))}
    if config:
        groups["config"] = config | {"expected": config["expected"] - at}
    return groups


def _flat(groups: Groups, blanks: Groups) -> Features:
    features = {f"has_{name}": float(name in groups) for name in blanks}
    for group in (blanks | groups).values():
        features |= group
    return features


def _configs_out_of_fold(cases: Sequence[Case]) -> Iterator[tuple[Case, Features]]:
    """Or the forecaster would trust the config more than a new run deserves."""
    readings, folds = read_cases(FIELD, cases), folds_of(cases, FOLDS)
    for held in sorted(set(folds)):
        others = [r for r, fold in zip(readings, folds, strict=True) if fold != held]
        fit = FieldFit.fitted(FIELD, others)
        own = (r for r, fold in zip(readings, folds, strict=True) if fold == held)
        yield from ((r.case, config_group(fit, r.terms)) for r in own if r.terms)


def _means(all_groups: Sequence[Groups]) -> Groups:
    import pandas as pd

    tables = {name: pd.DataFrame([g[name] for g in all_groups if name in g]) for name in SHOWN}
    return {name: table.mean().round(4).to_dict() for name, table in tables.items()}  # type: ignore[misc]


@dataclass(frozen=True)
class Forecaster:
    model: dict[str, Any]
    blanks: Groups  # what stands in for a group that is missing

    @classmethod
    def fitted(cls, cases: Sequence[Case]) -> Self:
        from groklab.theories.learned.cure_fitting import Cases, fit_cure_model

        cases = [c for c in cases if c.run.t_gen is not None or c.run.status != "diverged"]
        configs, seen, rows = dict(_configs_out_of_fold(cases)), [], []
        for case, *place in zip(cases, weights_of(cases), folds_of(cases, FOLDS), strict=True):
            run, trace = case.run, columns_of(case.run)
            for cut in cut_steps(run, first=50):
                if "test_acc" in (curves := curves_until(trace, cut)):
                    seen.append(groups_of(curves, run.settings, configs.get(case)))
                    ends = np.array([run.t_gen or run.steps, max(case.budget, run.steps)])
                    left = np.log10(ends / curves["test_acc"][0][-1] - 1)
                    rows.append([*left, run.t_gen is not None, *place])
        blanks, random = _means(seen), np.random.RandomState(0)
        shown = [
            _flat({name: g for name, g in groups.items() if random.rand() < SHOWN[name]}, blanks)
            for groups in seen * SHOWINGS
        ]
        features = {name: np.array([row[name] for row in shown]) for name in shown[0]}
        left, given, ended, weights, folds = np.tile(rows, (SHOWINGS, 1)).T
        model = fit_cure_model(Cases(features, left, given, ended > 0, weights, folds), SEARCH)
        return cls(asdict(model), blanks)

    @cached_property
    def _model(self) -> CureModel:
        return CureModel(**self.model)

    def outlook(
        self, curves: Mapping[str, Curve], settings: Settings | None, config: Features | None
    ) -> Outlook:
        """Raises Refusal."""
        if "test_acc" not in curves:
            raise Refusal("A forecast needs test accuracies at two steps, the last a recent one.")
        at = float(curves["test_acc"][0][-1])
        spread = self._model.spread(_flat(groups_of(curves, settings, config), self.blanks))
        ends = (1 + 10 ** spread.quantile(s, math.log10(HORIZON)) for s in (0.1, 0.5, 0.9))
        low, median, high = ends
        return Outlook(
            t_gen=at * median,
            chance=lambda steps: spread.chance(math.log10(max(steps / at - 1, 1e-9))),
            interval=[round(math.log10(end / median), 4) for end in (low, high)],
            warnings=[UNLIKE] * (spread.novelty > self._model.usual_novelty),
        )
