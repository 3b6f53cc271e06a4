"""A task is a table: a row of operand tokens, and the class that they lead to."""

import hashlib
import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from groklab.config.randomness import Stream, random_state

Integers = NDArray[np.integer]


@dataclass(frozen=True)
class Table:
    operands: Integers  # [rows, positions], tokens from 0
    labels: Integers  # [rows], classes from 0
    tokens: int
    classes: int

    @classmethod
    def of(cls, operands: Integers, targets: Integers) -> Self:
        """The classes are the distinct targets, in ascending order."""
        distinct, labels = np.unique(targets, return_inverse=True)
        return cls(
            operands.astype(np.int32),
            labels.astype(np.int32),
            int(operands.max()) + 1,
            len(distinct),
        )

    @property
    def rows(self) -> int:
        return len(self.labels)

    @property
    def positions(self) -> int:
        return int(self.operands.shape[1])

    def sha256(self) -> str:
        rows = np.column_stack([self.operands, self.labels]).astype("<i4")
        return hashlib.sha256(f"{rows.shape}".encode() + rows.tobytes()).hexdigest()

    def to_csv(self) -> str:
        rows = np.column_stack([self.operands, self.labels]).tolist()
        return "".join(",".join(map(str, row)) + "\n" for row in rows)

    def split(self, train_fraction: float, seed: int) -> tuple[Integers, Integers]:
        """Row numbers for training and testing. A larger fraction only adds training rows."""
        order = random_state(Stream.SPLIT, seed).permutation(self.rows)
        size = training_rows(self.rows, train_fraction)
        return np.sort(order[:size]), np.sort(order[size:])

    def depends_on_the_sum_alone(self) -> bool:
        """Whether this is a whole p × p table whose class is a function of (a + b) mod p."""
        p = self.tokens
        if not np.array_equal(self.operands, all_operands(p, 2)):
            return False
        return bool((self.labels == self.labels[self.operands.sum(axis=1) % p]).all())


def training_rows(rows: int, train_fraction: float) -> int:
    return math.floor(rows * train_fraction + 1e-9)  # 0.29 * 100 is just under 29 in binary


def all_operands(tokens: int, positions: int) -> Integers:
    return np.indices((tokens,) * positions).reshape(positions, -1).T
