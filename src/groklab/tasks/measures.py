"""How hard a rule is, judged from its table alone. docs/theories.md defines each measure."""

import logging
import math
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groklab.config.randomness import Stream, random_state
from groklab.config.schema import TaskConfig
from groklab.errors import InputError
from groklab.tasks.build import build_table, checked_size
from groklab.tasks.table import Integers, Table

MAX_SYMBOLS = 2048
MAX_CONTEXTS = 4096
SLOW_ROWS = 500_000

Floats = NDArray[np.float64]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measures:
    rank_exponent: float
    stability: float
    distinct_share: float
    order_load: float
    channels: float
    linear_top1_share: float
    linear_erank: float


@dataclass(frozen=True)
class Description:
    rows: int
    positions: int
    tokens: int
    classes: int
    unknowns: int  # tokens that behave differently in a position, summed over positions
    measures: Measures

    @property
    def critical_fraction(self) -> float:
        """f_c: the share of rows that a coupon collector needs to meet every unknown."""
        return self.unknowns * math.log(self.unknowns) / self.rows

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"critical_fraction": self.critical_fraction}


def _perplexity(weights: Floats) -> float:
    """exp(entropy). Of singular values, this is the effective rank."""
    shares = weights[weights > 1e-12 * weights.max()] / weights.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def _ranks(values: Integers) -> Integers:
    """Each value's place among the distinct ones. Counting beats sorting, if they are dense."""
    if values.max() > 4 * len(values):
        return np.unique(values, return_inverse=True)[1]
    return (np.cumsum(np.bincount(values) > 0) - 1)[values]


def row_keys(operands: Integers) -> Integers:
    """A number per row, equal where rows are equal. Much faster than np.unique along an axis."""
    keys: Integers = np.zeros(len(operands), np.int64)
    for column in operands.T:
        keys = _ranks(keys * (int(column.max()) + 1) + column)
    return keys


def token_agreement(table: Table, position: int) -> tuple[Floats, Integers]:
    """A[i, j] = P(target unchanged | token i swapped for j), and each row's token as an i."""
    tokens = _ranks(table.operands[:, position])
    contexts = row_keys(np.delete(table.operands, position, axis=1))
    contexts = random_state(Stream.TABLE).permutation(contexts.max() + 1)[contexts]
    kept = contexts < MAX_CONTEXTS
    targets = np.full((tokens.max() + 1, contexts[kept].max() + 1), -1, np.int16)
    targets[tokens[kept], contexts[kept]] = table.labels[kept]
    known = (targets >= 0).astype(np.float32)
    same = [np.count_nonzero(targets == np.where(row < 0, -2, row), axis=1) for row in targets]
    agreement = np.array(same) / np.maximum(known @ known.T, 1).astype(float)
    np.fill_diagonal(agreement, 1)
    return agreement, tokens


def _order_load(table: Table) -> float:
    """The share of rows whose target changes when the first two operands swap."""
    if table.positions < 2:
        return 0.0
    swapped = table.operands[:, [1, 0, *range(2, table.positions)]]
    keys, mirrors = np.split(row_keys(np.concatenate([table.operands, swapped])), 2)
    labels = np.full(2 * table.rows, -1)
    labels[keys] = table.labels
    present = labels[mirrors] >= 0
    return float((labels[mirrors] != table.labels)[present].mean()) if present.any() else 1.0


def _linear_spectrum(table: Table) -> Floats:
    """Singular values of P(class | position, token): all that a linear model can see."""
    slots = table.operands + table.tokens * np.arange(table.positions)
    cells = (slots * table.classes + table.labels[:, None]).ravel()
    counts = np.bincount(cells, minlength=table.positions * table.tokens * table.classes)
    joint = counts.reshape(-1, table.classes)
    return np.linalg.svd(joint / np.maximum(joint.sum(axis=1, keepdims=True), 1), compute_uv=False)


def describe_table(table: Table) -> Description:
    exponents, stabilities, merged = [], [], []
    for position in range(table.positions):
        agreement, tokens = token_agreement(table, position)
        size = len(agreement)
        rank = _perplexity(np.abs(np.linalg.eigvalsh(agreement)))
        exponents.append(math.log(rank) / math.log(size) if size > 1 else 0.0)
        stabilities.append((agreement.sum() - size) / (size * size - size) if size > 1 else 1.0)
        merged.append((agreement == 1).argmax(axis=1)[tokens])  # the first token that acts the same
    spectrum = _linear_spectrum(table)
    figures = {
        "rank_exponent": np.mean(exponents),
        "stability": np.mean(stabilities),
        "distinct_share": (row_keys(np.transpose(merged)).max() + 1) / table.rows,
        "order_load": _order_load(table),
        "channels": _perplexity(np.bincount(table.labels).astype(float)),
        "linear_top1_share": spectrum[0] / spectrum.sum(),
        "linear_erank": _perplexity(spectrum),
    }
    measures = Measures(**{name: round(float(value), 9) + 0.0 for name, value in figures.items()})
    unknowns = sum(len(np.unique(column)) for column in merged)
    return Description(table.rows, table.positions, table.tokens, table.classes, unknowns, measures)


@lru_cache(maxsize=1024)
def _describe(task: TaskConfig) -> Description:
    size = checked_size(task)
    if max(size.tokens, size.classes) > MAX_SYMBOLS:
        raise InputError(
            f"This task has {size.tokens:,} tokens and {size.classes:,} classes. "
            f"Measures and predictions are limited to {MAX_SYMBOLS:,} of each."
        )
    if size.rows > SLOW_ROWS:
        log.warning("Measuring a table of %s rows. This takes a while.", f"{size.rows:,}")
    return describe_table(build_table(task))


def describe(task: TaskConfig) -> Description:
    checked_size(task)
    return _describe(task.model_copy(update={"train_fraction": 0.5}))
