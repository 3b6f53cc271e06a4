"""Tables only: nothing here trains."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from groklab.config.schema import TaskConfig
from groklab.tasks.build import build_table, checked_size
from groklab.tasks.families import FAMILIES

P = 13
RULES = {
    "modadd": lambda a, b: a + b,
    "modsub": lambda a, b: a - b,
    "modsq": lambda a, b: a * a + b * b,
    "modquad": lambda a, b: a * a + a * b + b * b,
    "modcube": lambda a, b: a * a * a + b * b * b,
    "modmul": lambda a, b: a * b,
    "moddiv": lambda a, b: next(c for c in range(P) if b * c % P == a),
    "modadd3": lambda a, b, c: a + b + c,
    "modmax": max,
    "firstarg": lambda a, b: a,
    "cmp": lambda a, b: int(a > b),
    "modmin": min,
    "modgcd": math.gcd,
    "modexp": pow,
    "polymix": lambda a, b: a * a + 3 * a * b + b,
    "modaffine": lambda a, b: 3 * a + 5 * b + 7,
    "modxor": lambda a, b: a ^ b,
    "modinv": lambda a, b: pow(a + b, P - 2, P),
    "modsqsum": lambda a, b: (a + b) * (a + b),
    "modhalf": lambda a, b: next(c for c in range(P) if (2 * c - a - b) % P == 0),
    "modsum2": lambda a, b: a + b + b,
    "modtriple": lambda a, b: a + a + a + b,
    "digitsum": lambda a, b: sum(map(int, f"{a}{b}")),
    "absdiff": lambda a, b: max(a, b) - min(a, b),
    "modand": lambda a, b: a & b,
    "modor": lambda a, b: a | b,
    "modcmp3": lambda a, b: (a > b) - (a < b),
}


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - {"perm", "parity"}))
def test_modular_families_against_plain_python(name):
    task = TaskConfig(name=name, p=P)
    table = build_table(task)
    rows = list(itertools.product(range(P), repeat=3 if name == "modadd3" else 2))
    rows = [row for row in rows if name != "moddiv" or row[1]]
    targets = [RULES[name](*row) % P for row in rows]
    assert table.operands.tolist() == [list(row) for row in rows]
    assert table.labels.tolist() == [sorted(set(targets)).index(target) for target in targets]
    assert checked_size(task) == (table.rows, table.positions, table.tokens, P)


def test_perm_is_composition():
    elements = list(itertools.permutations(range(4)))
    table = build_table(TaskConfig(name="perm", degree=4))
    assert table.rows == 24 * 24
    for (a, b), c in zip(table.operands, table.labels, strict=True):
        assert elements[c] == tuple(elements[a][i] for i in elements[b])


@pytest.mark.parametrize(("bits", "rows"), [(5, 1000), (10, 700), (12, 1000), (62, 500)])
def test_parity_rows_are_distinct_and_labelled_by_the_first_k_bits(bits, rows):
    table = build_table(TaskConfig(name="parity", bits=bits, k=3, rows=rows))
    assert np.unique(table.operands, axis=0).shape == (min(rows, 2**bits), bits)
    assert (table.labels == np.bitwise_xor.reduce(table.operands[:, :3], axis=1)).all()


@given(st.integers(1, 99), st.integers(0, 2**32 - 1))
def test_a_split_is_a_seeded_partition(percent, seed):
    table = build_table(TaskConfig(p=10))
    train, test = table.split(percent / 100, seed)
    assert len(train) == percent
    assert sorted([*train, *test]) == list(range(100))
    assert np.array_equal(train, table.split(percent / 100, seed)[0])


def test_seeds_give_different_splits():
    table = build_table(TaskConfig())
    assert not np.array_equal(table.split(0.5, 0)[0], table.split(0.5, 1)[0])


def test_two_million_rows_are_allowed():
    assert checked_size(TaskConfig(p=1500)).rows == 2_250_000
