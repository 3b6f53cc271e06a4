"""A model's loss, accuracy and gradient on some rows, by the fastest path that serves it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from groklab.config.schema import Config
from groklab.engine import forward
from groklab.engine.jax_backend.losses import LOSSES, margins
from groklab.engine.jax_backend.native import call_kernel, native_outputs
from groklab.models import mlp
from groklab.models.architecture import Architecture
from groklab.models.fold import Fold, fold_outputs
from groklab.models.layers import Weights, product
from groklab.models.transformer import first_block
from groklab.models.transformer import forward as transformer

BLOCK_ROWS = 4096

Sums = TypeVar("Sums")


class Rows(NamedTuple):
    operands: Array  # [rows, positions]
    labels: Array
    shares: Array  # each row's weight in the mean; zero marks padding


class Score(NamedTuple):
    loss: Array
    correct: Array  # rows whose right logit is strictly the largest


@dataclass(frozen=True)
class Objective:
    model: Architecture
    loss: str
    kernel: str | None

    @classmethod
    def of(cls, config: Config, model: Architecture, kernel: str | None) -> Self:
        loss: str = config.train.loss
        if config.intervention.stablemax:
            loss = "stablemax"
        elif loss == "cross_entropy" and config.train.precision == "float32_textbook":
            loss = "textbook_cross_entropy"
        return cls(model, loss, kernel if model.folds or first_block.serves(model) else None)

    def score(self, weights: Weights, rows: Rows) -> Score:
        if self.kernel and self.model.folds:
            (score,) = self._native(*self._fold(weights, rows), rows, differentiate=False)
            return Score(*score)
        return _sum_over_blocks(lambda block: Score(*self._plain(weights, block)), rows)

    def score_and_gradient(self, weights: Weights, rows: Rows) -> tuple[Score, Weights]:
        if self.kernel and self.model.folds:
            fold, pull_back, index = jax.vjp(lambda w: self._fold(w, rows), weights, has_aux=True)
            score, *gradients = self._native(fold, index, rows, differentiate=True)
            return Score(*score), pull_back(Fold(*gradients))[0]
        differentiate = jax.value_and_grad(self._plain, has_aux=True)
        totals, gradient = _sum_over_blocks(lambda block: differentiate(weights, block), rows)
        return Score(*totals), gradient

    def _fold(self, weights: Weights, rows: Rows) -> tuple[Fold, Array]:
        fold = transformer.fold if self.model.kind == "transformer" else mlp.fold
        return fold(self.model, weights, rows.operands)

    def _native(self, fold: Fold, index: Array, rows: Rows, *, differentiate: bool) -> list[Array]:
        assert self.kernel
        return call_kernel(
            self.kernel,
            fold,
            (index, rows.labels, rows.shares),
            activation=self.model.activation,
            loss=self.loss,
            differentiate=differentiate,
        )

    def _plain(self, weights: Weights, rows: Rows) -> tuple[Array, Array]:
        if self.model.folds:
            logits = fold_outputs(*self._fold(weights, rows), self.model.activation)
        elif self.kernel:
            apply = partial(native_outputs, self.kernel)
            features = transformer.features(self.model, weights, rows.operands, apply)
            logits = product(features, weights["unembed"])
        else:
            logits = forward.logits(self.model, weights, rows.operands)
        right = rows.labels[:, None] == jnp.arange(logits.shape[1])
        correct = (margins(logits, right) < 0).all(axis=1) & (rows.shares > 0)
        return LOSSES[self.loss](logits, right) @ rows.shares, correct.sum(dtype=logits.dtype)


def _sum_over_blocks(function: Callable[[Rows], Sums], rows: Rows) -> Sums:
    """function(rows), a block at a time, so that activations take bounded memory."""
    count = math.ceil(len(rows.labels) / BLOCK_ROWS)
    if count == 1:
        return function(rows)

    def in_blocks(column: Array) -> Array:
        padding = [(0, -len(column) % count)] + [(0, 0)] * (column.ndim - 1)
        return jnp.pad(column, padding).reshape(count, -1, *column.shape[1:])

    def add_block(total: Sums, block: Rows) -> tuple[Sums, None]:
        return jax.tree.map(jnp.add, total, function(block)), None

    zeros: Sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, rows))
    return jax.lax.scan(add_block, zeros, Rows(*map(in_blocks, rows)))[0]
