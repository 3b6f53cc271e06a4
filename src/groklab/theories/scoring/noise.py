"""Seed noise, and the ceiling that it puts on any predictor that sees only the config."""

import math
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np


class Noise(NamedTuple):
    """The standard deviation of log10 t_gen between seeds."""

    mlp: float
    transformer: float

    def ceiling(self, tolerance: float, has_attention: Iterable[bool]) -> float:
        """The share of such runs within `tolerance` of their cell's true median."""
        spreads = (self.transformer if attention else self.mlp for attention in has_attention)
        return fmean(math.erf(tolerance / (spread * math.sqrt(2))) for spread in spreads)


PUBLISHED_NOISE = Noise(mlp=0.038, transformer=0.218)


def within_cells(values: Sequence[float], cells: Sequence[Hashable]) -> tuple[float, float]:
    """The pooled standard deviation within cells, and the widest range in any one."""
    groups: dict[Hashable, list[float]] = {}
    for value, cell in zip(values, cells, strict=True):
        groups.setdefault(cell, []).append(value)
    freedom = len(values) - len(groups)
    if not freedom:
        return math.nan, math.nan
    squares = sum(np.var(group) * len(group) for group in groups.values())
    return math.sqrt(squares / freedom), max(max(group) - min(group) for group in groups.values())
