"""The built-in task families."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from groklab.config.randomness import Stream, random_state
from groklab.config.schema import TaskConfig
from groklab.errors import InputError
from groklab.tasks.table import Integers, Table, all_operands


class Size(NamedTuple):
    rows: int
    positions: int
    tokens: int
    classes: int  # at most


class Family(Protocol):
    @property
    def formula(self) -> str: ...

    @property
    def keys(self) -> tuple[str, ...]: ...

    def size(self, task: TaskConfig) -> Size:
        """The table's size, without building it. Raises if the family cannot be that size."""

    def table(self, task: TaskConfig) -> Table: ...


@dataclass(frozen=True)
class Modular:
    """Operands run from 0 to p − 1, and the rule's result is taken mod p."""

    formula: str
    rule: Callable[..., Any]
    positions: int = 2
    needs_prime: bool = False
    skips_zero_b: bool = False
    keys = ("p",)

    def size(self, task: TaskConfig) -> Size:
        p = task.p
        if self.needs_prime and any(p % d == 0 for d in range(2, math.isqrt(p) + 1)):
            raise InputError(f"task.p={p} is not prime, and {task.name} needs a prime to divide.")
        return Size(p**self.positions - p * self.skips_zero_b, self.positions, p, p)

    def table(self, task: TaskConfig) -> Table:
        operands = all_operands(task.p, self.positions)
        if self.skips_zero_b:
            operands = operands[operands[:, 1] != 0]
        return Table.of(operands, self.rule(*operands.T, task.p) % task.p)


class Halving(Modular):
    def size(self, task: TaskConfig) -> Size:
        if task.p % 2 == 0:
            raise InputError(f"task.p={task.p} is even, and {task.name} needs an odd p to halve.")
        return super().size(task)


class Permutations:
    formula = "a∘b in the symmetric group on task.degree items"
    keys = ("degree",)

    def size(self, task: TaskConfig) -> Size:
        order = math.factorial(task.degree)
        return Size(order**2, 2, order, order)

    def table(self, task: TaskConfig) -> Table:
        elements = np.array(list(itertools.permutations(range(task.degree))))
        operands = all_operands(len(elements), 2)
        composed = np.take_along_axis(elements[operands[:, 0]], elements[operands[:, 1]], axis=1)
        # Read as digits, permutations sort as they are listed, so class i is token i.
        return Table.of(operands, composed @ task.degree ** np.arange(task.degree)[::-1])


class Parity:
    formula = "parity of the first task.k of task.bits bits, on task.rows distinct strings"
    keys = ("bits", "k", "rows")

    def size(self, task: TaskConfig) -> Size:
        if task.k > task.bits:
            raise InputError(f"task.k={task.k} must be at most task.bits={task.bits}.")
        return Size(min(task.rows, 2**task.bits), task.bits, 2, 2)

    def table(self, task: TaskConfig) -> Table:
        rows = self.size(task).rows
        random = random_state(Stream.TABLE, task.bits)
        if 2**task.bits <= 4 * rows:
            strings = random.permutation(2**task.bits)[:rows]
        else:
            strings = np.empty(0, np.int64)
            while len(strings) < rows:
                drawn = random.randint(2**task.bits, size=rows - len(strings), dtype=np.int64)
                strings = np.union1d(strings, drawn)
        operands = (np.sort(strings)[:, None] >> np.arange(task.bits)) & 1
        return Table.of(operands, operands[:, : task.k].sum(axis=1) % 2)


def modular_power(base: Integers, exponent: Integers, p: int) -> Integers:
    result = np.ones_like(base)
    for bit in range(int(exponent.max()).bit_length()):
        result = np.where((exponent >> bit) & 1, result * base % p, result)
        base = base * base % p
    return result


def _inverse(values: Integers, p: int) -> Integers:
    return np.array([0, *(pow(value, -1, p) for value in range(1, p))])[values % p]


def _digit_sum(values: Integers) -> Any:
    return sum(values // 10**place % 10 for place in range(len(str(values.max()))))


FAMILIES: dict[str, Family] = {
    "modadd": Modular("a + b", lambda a, b, p: a + b),
    "modsub": Modular("a − b", lambda a, b, p: a - b),
    "modsq": Modular("a² + b²", lambda a, b, p: a**2 + b**2),
    "modquad": Modular("a² + ab + b²", lambda a, b, p: a**2 + a * b + b**2),
    "modcube": Modular("a³ + b³", lambda a, b, p: a**3 + b**3),
    "perm": Permutations(),
    "modmul": Modular("ab", lambda a, b, p: a * b),
    "moddiv": Modular(
        "a / b for b ≠ 0; p prime",
        lambda a, b, p: a * _inverse(b, p),
        needs_prime=True,
        skips_zero_b=True,
    ),
    "modadd3": Modular("a + b + c", lambda a, b, c, p: a + b + c, positions=3),
    "modmax": Modular("max(a, b)", lambda a, b, p: np.maximum(a, b)),
    "parity": Parity(),
    "firstarg": Modular("a", lambda a, b, p: a),
    "cmp": Modular("1 if a > b, else 0", lambda a, b, p: a > b),
    "modmin": Modular("min(a, b)", lambda a, b, p: np.minimum(a, b)),
    "modgcd": Modular("gcd(a, b)", lambda a, b, p: np.gcd(a, b)),
    "modexp": Modular("a to the power b, with 0⁰ = 1", modular_power),
    "polymix": Modular("a² + 3ab + b", lambda a, b, p: a**2 + 3 * a * b + b),
    "modaffine": Modular("3a + 5b + 7", lambda a, b, p: 3 * a + 5 * b + 7),
    "modxor": Modular("a xor b", lambda a, b, p: a ^ b),
    "modinv": Modular(
        "1 / (a + b), and 0 at 0; p prime", lambda a, b, p: _inverse(a + b, p), needs_prime=True
    ),
    "modsqsum": Modular("(a + b)²", lambda a, b, p: (a + b) ** 2),
    "modhalf": Halving("(a + b) / 2; p odd", lambda a, b, p: (a + b) * ((p + 1) // 2)),
    "modsum2": Modular("a + 2b", lambda a, b, p: a + 2 * b),
    "modtriple": Modular("3a + b", lambda a, b, p: 3 * a + b),
    "digitsum": Modular(
        "the sum of the decimal digits of a and b", lambda a, b, p: _digit_sum(a) + _digit_sum(b)
    ),
    "absdiff": Modular("|a − b|", lambda a, b, p: abs(a - b)),
    "modand": Modular("a and b, bit by bit", lambda a, b, p: a & b),
    "modor": Modular("a or b, bit by bit", lambda a, b, p: a | b),
    "modcmp3": Modular("the sign of a − b", lambda a, b, p: np.sign(a - b)),
}
