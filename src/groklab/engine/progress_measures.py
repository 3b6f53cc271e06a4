"""Optional columns of a trace, which show what changes while the accuracies stand still."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from groklab.config.schema import MeasureConfig
from groklab.engine.forward import features, logits
from groklab.engine.jax_backend.losses import cross_entropy
from groklab.engine.jax_backend.objective import Rows
from groklab.models.architecture import Architecture
from groklab.models.layers import Weights

PROBE_ROWS = 2048
KEY_SHARE = 0.01


def fourier_concentration(embedding: Array) -> Array:
    """Σ share² over a column's frequencies, averaged over columns by their power."""
    power = jnp.abs(jnp.fft.rfft(embedding, axis=0)[1:]) ** 2
    totals = power.sum(axis=0)
    return ((power / jnp.where(totals > 0, totals, 1)) * power).sum() / totals.sum()


def spectral_entropy(activations: Array) -> Array:
    centred = activations - activations.mean(axis=0)
    spectrum = jnp.linalg.eigvalsh(centred.T @ centred).clip(0)
    entropy: Array = jax.scipy.special.entr(spectrum / spectrum.sum()).sum()
    return entropy / math.log(max(2, activations.shape[1]))


@dataclass(frozen=True)
class ProgressMeasures:
    model: Architecture
    chosen: MeasureConfig

    def measure(self, weights: Weights, train: Rows, grid: Rows, keys: Array) -> dict[str, Array]:
        """`grid` is the whole table, and `keys` masks the key frequencies."""
        found: dict[str, Array] = {}
        if self.chosen.layer_norms:
            found |= {f"norm.{name}": jnp.linalg.norm(array) for name, array in weights.items()}
        if self.chosen.fourier:
            embedding = weights["embed" if "embed" in weights else "hidden0.weight"]
            found["fourier_concentration"] = fourier_concentration(embedding[: self.model.tokens])
        if self.chosen.spectral_entropy:
            probe = train.operands[:: math.ceil(len(train.labels) / PROBE_ROWS)]
            found["spectral_entropy"] = spectral_entropy(features(self.model, weights, probe))
        if self.chosen.restricted_loss:
            found |= self._ablated_losses(weights, train, grid, keys)
        return found

    def key_frequencies(self, weights: Weights, grid: Rows) -> list[int]:
        """Those that hold at least 1% of the logits' power as a function of a + b."""
        spectrum = self._spectrum(self._grid_logits(weights, grid), grid)[1:]
        power = (jnp.abs(spectrum - spectrum.mean(axis=1, keepdims=True)) ** 2).sum(axis=1)
        return [int(k) + 1 for k in jnp.flatnonzero(power >= KEY_SHARE * power.sum())]

    def _grid_logits(self, weights: Weights, grid: Rows) -> Array:
        """[a, b, class], computed for one a at a time to bound memory."""
        operands = grid.operands.reshape(self.model.tokens, self.model.tokens, 2)
        found: Array = jax.lax.map(lambda rows: logits(self.model, weights, rows), operands)
        return found

    def _sums(self, rows: Rows) -> Array:
        return rows.operands.sum(axis=1) % self.model.tokens

    def _spectrum(self, grid_logits: Array, grid: Rows) -> Array:
        """[frequency, class]: the projections onto cos and sin of 2πk(a + b)/p."""
        p = self.model.tokens
        by_sum = jax.ops.segment_sum(grid_logits.reshape(p * p, -1), self._sums(grid), p) / p
        return jnp.fft.rfft(by_sum, axis=0)

    def _ablated_losses(
        self, weights: Weights, train: Rows, grid: Rows, keys: Array
    ) -> dict[str, Array]:
        def loss(values: Array, rows: Rows) -> Array:
            right = rows.labels[:, None] == jnp.arange(values.shape[1])
            return cross_entropy(values, right).mean()

        whole = self._grid_logits(weights, grid)
        waves = jnp.fft.irfft(self._spectrum(whole, grid) * keys[:, None], self.model.tokens, 0)
        a, b = train.operands.T
        return {
            "restricted_loss": loss(waves[self._sums(grid)] + whole.mean(axis=(0, 1)), grid),
            "excluded_loss": loss(whole[a, b] - waves[self._sums(train)], train),
        }
