"""A table's structure against hand-worked cases, and the chance of generalising."""

import numpy as np
import pytest
import statsmodels.api as sm

import groklab
from groklab.config.schema import TaskConfig
from groklab.tasks.build import build_table
from groklab.tasks.structure import structure_of
from groklab.theories.fitting import chance


def structure(rule, p=13):
    return structure_of(TaskConfig(rule=rule, p=p), 0)


@pytest.mark.parametrize(
    ("rule", "symmetry", "mirror"),
    [
        ("(a+b)%p", 1, 1),
        ("(a-b)%p", 0, 1),  # the swapped row's class is minus this one's
        ("(a+2*b)%p", 0, 1 / 13),
        ("(a-b+c)%p", 1, 1),
    ],
)
def test_symmetry_and_mirror(rule, symmetry, mirror):
    found = structure(rule)
    assert (found.symmetry, found.mirror) == pytest.approx((symmetry, mirror), abs=1e-6)


def test_group_likeness_sees_through_a_disguise():
    for disguised in ("(a+b)%p", "(3*a+pow(b,p-2,p))%p", "(a**5-b**3)%p"):
        assert structure(disguised, 29).group_likeness == 1
    assert structure("(a*a+3*a*b+b**3)%p", 29).group_likeness < 0.3


def test_copied_counts_the_test_rows_with_a_twin_or_a_mirror_in_training():
    def spelled(rows):
        return [frozenset(min(token, 13 - token) for token in row) for row in table.operands[rows]]

    task = TaskConfig(rule="(a*a+b*b)%p", p=13, train_fraction=0.2)
    table = build_table(task)
    for seed in range(5):
        train, test = map(spelled, table.split(0.2, seed))
        expected = np.mean([row in train for row in test])
        assert structure_of(task, seed).copied == pytest.approx(expected, abs=1e-6)


def test_votes_and_counts_solve_smooth_rules_and_not_a_latin_square():
    assert structure("max(a,b)", 31).voted > 0.9
    assert structure("a//4+0*b", 31).counted == 1
    latin = structure("(a+2*b)%p", 31)
    assert (latin.copied, latin.voted, latin.inferred, latin.counted) == (0, 0, 0, 0)


def test_describe_shows_the_structure():
    assert groklab.describe_task("task.name=modmul")["structure"]["symmetry"] == 1


def test_the_odds_are_those_of_statsmodels_when_every_budget_is_ample(monkeypatch):
    monkeypatch.setattr(chance, "RIDGE", 0)
    random = np.random.default_rng(0)
    terms = sm.add_constant(random.normal(size=(400, 2)))
    seen = random.logistic(size=400) < terms @ [0.5, 2, -1]
    expected = sm.Logit(seen.astype(float), terms).fit(disp=False).params
    assert chance.fit_odds(terms, np.ones(400), seen) == pytest.approx(expected, abs=1e-3)


def test_the_odds_allow_for_budgets_that_were_too_short():
    random = np.random.default_rng(0)
    on_time = random.random(20_000)
    seen = random.random(20_000) < 0.8 * on_time
    (odds,) = chance.fit_odds(np.ones((20_000, 1)), on_time, seen)
    assert chance.sigmoid(odds) == pytest.approx(0.8, abs=0.02)


def test_calibration_by_hand():
    found = chance.calibration([(0.1, False), (0.1, True), (0.9, True), (1.0, True)])
    assert found["brier"] == pytest.approx((0.01 + 0.81 + 0.01) / 4)
    assert found["brier_of_base_rate"] == 0.1875
    assert found["bins"] == [
        {"n": 2, "predicted": 0.1, "observed": 0.5},
        {"n": 2, "predicted": 0.95, "observed": 1},
    ]
