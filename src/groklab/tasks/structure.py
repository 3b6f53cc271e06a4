"""What a table offers a learner, and how much of a test split follows from its training rows.

docs/theories.md defines each figure.
"""

import itertools
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from groklab.config.randomness import Stream, random_state
from groklab.config.schema import TaskConfig
from groklab.tasks.build import build_table
from groklab.tasks.measures import Floats, row_keys, token_agreement
from groklab.tasks.table import Integers, Table

MAX_REORDERED_POSITIONS = 3
MAX_VOTERS, MAX_ASKED = 4000, 500
VOTE_SHARPNESS = 8
ANCHORS, RELATIONS_PER_ANCHOR, MAX_RELATED_CLASSES = 6, 16, 64


@dataclass(frozen=True)
class Structure:
    symmetry: float
    mirror: float
    likeness: float
    group_likeness: float
    copied: float
    voted: float
    inferred: float
    counted: float


def _mirrors(table: Table) -> list[tuple[Integers, Integers]]:
    """For each reordering of the operands: the rows that have an image, and those images."""
    found: list[tuple[Integers, Integers]] = []
    orders = itertools.permutations(range(table.positions))
    for order in list(orders)[1:] if table.positions <= MAX_REORDERED_POSITIONS else ():
        keys, images = np.split(row_keys(np.vstack([table.operands, table.operands[:, order]])), 2)
        row_of = np.full(2 * table.rows, -1)
        row_of[keys] = np.arange(table.rows)
        rows = np.flatnonzero(row_of[images] >= 0)
        found += [(rows, row_of[images][rows])] if len(rows) else []
    return found


def _joint(first: Integers, second: Integers, classes: int) -> Floats:
    known = (first >= 0) & (second >= 0)
    cells = first[known] * classes + second[known]
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes).astype(float)


def _group_likeness(table: Table, position: int, distinct: Integers) -> float:
    """In a group, whatever one token does relative to another, a fourth does relative to any third.

    A relation is the joint distribution of two tokens' classes over the other operands.
    """
    contexts = row_keys(np.delete(table.operands, position, axis=1))
    if len(distinct) < 3 or table.rows < table.tokens * contexts.max() / 2:
        return 1.0
    classes = min(table.classes, MAX_RELATED_CLASSES)
    grid = np.full((table.tokens, contexts.max() + 1), -1)
    grid[table.operands[:, position], contexts] = table.labels % classes

    def relation(one: int, other: int) -> Floats:
        joint = _joint(grid[one], grid[other], classes)
        excess = (joint - np.outer(joint.sum(1), joint.sum(0)) / max(joint.sum(), 1)).ravel()
        return excess / (np.linalg.norm(excess) + 1e-9)  # type: ignore[no-any-return]

    random, matches = random_state(Stream.TABLE), []
    for anchor in random.choice(distinct, ANCHORS, replace=len(distinct) < ANCHORS):
        others = distinct[distinct != anchor]
        pairs = (random.choice(others, 2, replace=False) for _ in range(RELATIONS_PER_ANCHOR))
        asked = np.array([relation(*pair) for pair in pairs])
        matches.append(np.max([asked @ relation(anchor, other) for other in others], axis=0))
    return float(np.mean(matches))


class _Analysis:
    """The part that no split changes."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.agreements = [token_agreement(table, i) for i in range(table.positions)]
        twins = np.transpose([(a == 1).argmax(axis=1)[tokens] for a, tokens in self.agreements])
        own = row_keys(twins)
        self.copies = own.copy()  # equal for rows that twin tokens or a symmetry make the same
        chance = np.square(np.bincount(table.labels) / table.rows).sum()
        symmetries, mirrors = [0.0], [0.0]
        for rows, images in _mirrors(table):
            joint = _joint(table.labels[rows], table.labels[images], table.classes) / len(rows)
            symmetries.append((joint.trace() - chance) / (1 - chance))
            mirrors.append(joint.max(axis=1).sum())
            if (table.labels[rows] == table.labels[images]).all():
                self.copies[rows] = np.minimum(self.copies[rows], own[images])
        groups = [
            _group_likeness(table, i, np.unique(table.operands[:, i])[np.unique(twins[:, i])])
            for i in range(min(table.positions, MAX_REORDERED_POSITIONS))
        ]
        nearest = [np.where(a == 1, 0, a).max(axis=1).mean() for a, _ in self.agreements]
        self.figures = max(symmetries), max(mirrors), np.mean(nearest), np.mean(groups)

    def votes(self, voters: Integers, asked: Integers) -> Floats:
        """Each training row votes for its class, by how alike its tokens are to the asked row's."""
        weights = np.ones((len(voters), len(asked)))
        for agreement, tokens in self.agreements:
            weights *= (agreement**VOTE_SHARPNESS + 1e-4)[np.ix_(tokens[voters], tokens[asked])]
        return (weights.T @ np.eye(self.table.classes)[self.table.labels[voters]]).astype(float)


def _naive_bayes(table: Table, train: Integers, asked: Integers) -> Floats:
    prior = np.log(np.bincount(table.labels[train], minlength=table.classes) + 1)
    scores = np.tile((1 - table.positions) * prior, (len(asked), 1))
    for column in table.operands.T:
        counts = np.zeros((table.tokens, table.classes))
        np.add.at(counts, (column[train], table.labels[train]), 1)
        scores += np.log(counts[column[asked]] + 0.02)
    return scores


def _wins(scores: Floats, labels: Integers) -> NDArray[np.bool_]:
    """A tie loses, with a margin so that rounding decides none."""
    right = scores[np.arange(len(labels)), labels][:, None]
    return (scores >= right - 1e-9 * np.abs(right)).sum(axis=1) == 1  # type: ignore[no-any-return]


@lru_cache(maxsize=512)
def _analysis(task: TaskConfig) -> _Analysis:
    return _Analysis(build_table(task))


@lru_cache(maxsize=4096)
def structure_of(task: TaskConfig, split_seed: int) -> Structure:
    analysis = _analysis(task.model_copy(update={"train_fraction": 0.5}))
    table, random = analysis.table, random_state(Stream.TABLE)
    train, test = table.split(task.train_fraction, split_seed)
    voters, asked = random.permutation(train)[:MAX_VOTERS], random.permutation(test)[:MAX_ASKED]
    copied = np.isin(analysis.copies[asked], analysis.copies[train])
    voted = _wins(analysis.votes(voters, asked), table.labels[asked])
    counted = _wins(_naive_bayes(table, train, asked), table.labels[asked])
    shares = map(np.mean, (copied, voted, copied | voted, counted))
    return Structure(*(round(float(figure), 6) for figure in (*analysis.figures, *shares)))
