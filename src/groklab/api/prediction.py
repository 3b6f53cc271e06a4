"""Predicting the grokking step, and fitting and comparing theories, from Python."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from groklab.api.training import Spec, as_table, configs_of, run_config
from groklab.errors import InputError
from groklab.runs.run import Run
from groklab.runs.store import DEFAULT_STORE, Store, writable
from groklab.sweeps.planning import plan_sweep
from groklab.sweeps.pools import Hardware, worker_count
from groklab.tasks.build import is_dataset, outline_of
from groklab.tasks.measures import describe
from groklab.tasks.structure import structure_of
from groklab.theories.answering.predicting import (
    FittedTheory,
    Prediction,
    predict_from_config,
    shipped_theory,
)
from groklab.theories.answering.shipped import shipped
from groklab.theories.answering.trial_runs import predict_from_pilot, predict_from_probe
from groklab.theories.fitting.cases import Case, cases_of
from groklab.theories.fitting.domain import fitted_domain
from groklab.theories.registry import THEORIES, all_theories, find_theory
from groklab.theories.scoring.validation import headline, leaderboard
from groklab.theories.theory import Theory

if TYPE_CHECKING:
    import pandas as pd


def predict(
    *specs: Spec,
    theory: str | FittedTheory | None = None,
    probe: bool = False,
    pilot: bool = False,
    store: Store | str | Path = DEFAULT_STORE,
    progress: bool = True,
) -> Prediction:
    """Predict t_gen, by a shipped theory's name or one from `fit_theory`.

    Nothing is trained, unless `probe` asks for the run's first steps or `pilot` for a cheaper run.

    >>> found = groklab.predict("transformer", {"task.p": 59, "optimizer.weight_decay": 0.3})
    >>> found.interval[0] < found.t_gen < found.interval[1] < found.budget
    True
    """
    if probe and pilot:
        raise InputError("probe and pilot are two tiers. Choose one.")
    (config,) = configs_of(specs, single=True)
    tier = "probe" if probe else "pilot" if pilot else "config"
    fitted = theory if isinstance(theory, FittedTheory) else shipped_theory(theory, tier)
    if tier == "config":
        return predict_from_config(fitted, config)
    if fitted.theory.tier != tier:
        raise InputError(
            f"{fitted.theory.name} is a {fitted.theory.tier} theory, and uses no {tier}."
        )
    train = partial(run_config, store=store, hardware=Hardware(), force=False, progress=progress)
    if probe:
        return predict_from_probe(fitted, config, train)
    return predict_from_pilot(fitted, config, train, writable(store).runs)


def plan(
    *specs: Spec,
    store: Store | str | Path = DEFAULT_STORE,
    jobs: int | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Estimate the steps and time that `sweep` would take, as `sweep --dry-run` does.

    >>> found = groklab.plan("transformer", "optimizer.weight_decay=0.3,1", "seed=0..2")
    >>> found["to_train"], len(found["cells"]), found["seconds"] > 0
    (6, 2, True)
    """
    store = writable(store)
    return plan_sweep(configs_of(specs), store, shipped_theory(), worker_count(jobs), force)


def describe_task(*specs: Spec) -> dict[str, Any]:
    """A task's size, its seven complexity measures, and the structure of its split.

    Of a dataset, it gives how it was read: its rows, inputs and targets.

    >>> found = groklab.describe_task("task.name=moddiv", "task.p=23")
    >>> found["rows"], found["classes"]
    (506, 23)
    """
    (config,) = configs_of(specs, single=True)
    if is_dataset(config.task):
        signature, train_rows, test_rows = outline_of(config.task)
        return {
            "rows": train_rows + test_rows,
            "train_rows": train_rows,
            "features": signature.features,
            "tokens": signature.tokens,
            "targets": signature.outputs if signature.regression else signature.length or 1,
            "classes": 0 if signature.regression else signature.outputs,
        }
    described = describe(config.task).to_dict()
    return described | {"structure": asdict(structure_of(config.task, config.split_seed))}


def _cases(runs: Iterable[Run]) -> list[Case]:
    cases = cases_of({run.id: run for run in runs}.values())
    if not any(case.run.t_gen is not None for case in cases):
        raise InputError(f"A fit needs runs that generalised, and these {len(cases)} hold none.")
    return cases


def fit_theory(theory: str | Theory, runs: Iterable[Run]) -> FittedTheory:
    """Fit a theory to runs by censored likelihood, and cross-validate it.

    >>> runs = groklab.sweep("quadratic", "task.p=59", "optimizer.weight_decay=3,5", "seed=0..1")
    >>> fitted = groklab.fit_theory("constant", runs)
    >>> groklab.predict("quadratic", "task.p=59", theory=fitted).t_gen
    45
    """
    theory, cases = find_theory(theory), _cases(runs)
    return FittedTheory(theory, leaderboard([theory], cases)[0], fitted_domain(theory, cases))


def leaderboard_entries(
    runs: Iterable[Run] | None, theories: Iterable[str | Theory] | None
) -> list[dict[str, Any]]:
    chosen = list(map(find_theory, theories or THEORIES))
    if runs is not None:
        return leaderboard(chosen, _cases(runs))
    names = {theory.name for theory in chosen}
    return [entry for entry in shipped()["theories"] if entry["theory"] in names]


def compare_theories(
    runs: Iterable[Run] | None = None, theories: Iterable[str | Theory] | None = None
) -> pd.DataFrame:
    """The leaderboard on `runs`, or without them, the one that ships with groklab.

    >>> sorted(groklab.compare_theories(theories=["constant", "clock"])["theory"])
    ['clock', 'constant']
    """
    return as_table(list(map(headline, leaderboard_entries(runs, theories))))


def list_theories() -> pd.DataFrame:
    """Each theory's name, tier, formula and source.

    >>> groklab.list_theories().set_index("name")["formula"]["clock"]
    't = A / (lr·decay)'
    """
    return as_table([theory.summary() for theory in all_theories().values()])
