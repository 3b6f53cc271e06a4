"""The cyclic order in which a task is a sum, which gives its network a Fourier basis."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from groklab.config.schema import TaskConfig
from groklab.tasks.build import whole_data
from groklab.tasks.table import Integers, all_operands

ABSENT = -1
NO_BASIS = (
    "This task has no Fourier basis: its class is a function neither of a weighted sum of its "
    "operands mod p, nor of a product of their powers."
)


@dataclass(frozen=True, eq=False)
class Basis:
    """A row's class depends only on Σ coefficient · (its token's place in `tokens`)."""

    tokens: Integers
    coefficients: tuple[int, ...]
    classes: Integers  # of each sum
    generator: int | None  # for a product, whose tokens are this one's powers, without 0

    @property
    def order(self) -> int:
        return len(self.tokens)

    def rows(self) -> Integers:
        return self.tokens[all_operands(self.order, len(self.coefficients))]

    def sums(self, rows: Integers) -> Integers:
        """ABSENT for a row with a token outside the cycle."""
        place = np.full(self.order + 1, ABSENT)
        place[self.tokens] = np.arange(self.order)
        sums = place[rows] @ self.coefficients % self.order
        return np.where((place[rows] == ABSENT).any(axis=1), ABSENT, sums)

    def of_operand(self, position: int, frequencies: Integers) -> Integers:
        """The frequencies in one operand that make up these frequencies in the sum."""
        turned = frequencies * self.coefficients[position] % self.order
        return np.minimum(turned, self.order - turned)


def _cycles(p: int) -> Iterator[tuple[Integers, int | None]]:
    yield np.arange(p), None
    for generator in range(2, p):
        powers = [pow(generator, exponent, p) for exponent in range(p - 1)]
        if 0 not in powers and len(set(powers)) == p - 1:
            yield np.array(powers), generator
            return


def _as_sum(grid: Integers, pivot: int) -> tuple[tuple[int, ...], Integers] | None:
    """A step in any operand must equal some number of steps in the pivot."""
    order, units = len(grid), np.eye(grid.ndim, dtype=int)
    line = np.arange(order)[:, None] * units[pivot]
    classes, coefficients = grid[tuple(line.T)], []
    for unit in units:
        stepped = grid[tuple(((line + unit) % order).T)]
        fitting = (c for c in range(1, order) if np.array_equal(stepped, np.roll(classes, -c)))
        coefficients.append(next(fitting, 0))
    sums = all_operands(order, grid.ndim) @ coefficients % order
    fits = all(coefficients) and np.ptp(classes) and np.array_equal(grid.ravel(), classes[sums])
    return (tuple(coefficients), classes) if fits else None


@lru_cache(maxsize=64)
def basis_of(task: TaskConfig) -> Basis | None:
    """Read off the table, so that a rule or a file of the user's own has one too."""
    data = whole_data(task)
    signature, p, positions = data.signature, data.signature.tokens, data.signature.inputs[0]
    is_table = p > 2 and positions > 1 and not (signature.regression or signature.length)
    if not is_table or (p - 1) ** positions > len(data.x_train) + len(data.x_test):
        return None
    table = np.full((p,) * positions, ABSENT)
    for rows in (data.train, data.test):
        table[tuple(rows.inputs.T)] = rows.targets
    for tokens, generator in _cycles(p):
        grid = table[np.ix_(*[tokens] * positions)]
        for pivot in range(positions if grid.min() > ABSENT else 0):
            if found := _as_sum(grid, pivot):
                return Basis(tokens, *found, generator)
    return None
