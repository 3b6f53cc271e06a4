"""Optional columns of a trace, which show what changes while the accuracies stand still."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from groklab.config.schema import Config
from groklab.engine.backend import Network
from groklab.tasks.build import build_table
from groklab.tasks.dataset import Array
from groklab.tasks.table import all_operands

PROBE_ROWS = 2048
KEY_SHARE = 0.01

Measure = Callable[[Network], Mapping[str, float]]


def fourier_concentration(embedding: Array) -> float:
    """Σ share² over a column's frequencies, averaged over columns by their power."""
    power = np.abs(np.fft.rfft(embedding.astype(float), axis=0)[1:]) ** 2
    totals = power.sum(axis=0)
    return float(((power / np.where(totals > 0, totals, 1)) * power).sum() / totals.sum())


def spectral_entropy(activations: Array) -> float:
    centred = activations - activations.mean(axis=0, dtype=float)
    if not (np.isfinite(centred).all() and centred.any()):
        return math.nan
    spectrum = np.linalg.eigvalsh(centred.T @ centred)
    shares = spectrum[spectrum > 0] / spectrum[spectrum > 0].sum()
    return float(-(shares * np.log(shares)).sum() / math.log(max(2, activations.shape[1])))


def _layer_norms(net: Network) -> dict[str, float]:
    return {f"norm.{name}": float(np.linalg.norm(net.weights[name])) for name in net.trained}


def _fourier(net: Network) -> dict[str, float]:
    embedding = net.weights[net.model.entry.embedding or ""][: net.model.tokens]
    return {"fourier_concentration": fourier_concentration(embedding)}


def _spectral_entropy(net: Network) -> dict[str, float]:
    assert net.features
    probe = net.data.x_train[:: math.ceil(len(net.data.x_train) / PROBE_ROWS)]
    return {"spectral_entropy": spectral_entropy(net.features(probe))}


def _grid_logits(net: Network) -> Array:
    """[a, b, class]."""
    p = net.model.tokens
    return net.logits(all_operands(p, 2).astype(np.int32)).astype(float).reshape(p, p, -1)


def _spectrum(grid_logits: Array) -> Array:
    """[frequency, class]: the projections onto cos and sin of 2πk(a + b)/p."""
    by_sum = sum(np.roll(row, a, axis=0) for a, row in enumerate(grid_logits)) / len(grid_logits)
    return np.fft.rfft(by_sum, axis=0)


def key_frequencies(net: Network) -> list[int]:
    """Those that hold at least 1% of the logits' power as a function of a + b."""
    spectrum = _spectrum(_grid_logits(net))[1:]
    power = (np.abs(spectrum - spectrum.mean(axis=1, keepdims=True)) ** 2).sum(axis=1)
    return [int(k) + 1 for k in np.flatnonzero(power >= KEY_SHARE * power.sum())]


def _cross_entropy(logits: Array, labels: Array) -> float:
    margins = logits - np.take_along_axis(logits, labels[:, None], axis=1)
    peak = margins.max(axis=1)
    np.put_along_axis(margins, labels[:, None], -np.inf, axis=1)
    others = np.exp(margins - peak[:, None]).sum(axis=1)
    return float((peak + np.log1p(np.expm1(-peak) + others)).mean())


def _ablated_losses(keys: Sequence[int], class_of_sum: Array, net: Network) -> dict[str, float]:
    whole, p, (a, b) = _grid_logits(net), net.model.tokens, net.data.x_train.T
    kept = np.isin(np.arange(p // 2 + 1), keys)
    waves = np.fft.irfft(_spectrum(whole) * kept[:, None], p, axis=0)
    return {  # every sum occurs equally often, so the sums stand for the whole table
        "restricted_loss": _cross_entropy(waves + whole.mean(axis=(0, 1)), class_of_sum),
        "excluded_loss": _cross_entropy(whole[a, b] - waves[(a + b) % p], net.data.y_train),
    }


_MEASURES: dict[str, Measure] = {
    "layer_norms": _layer_norms,
    "fourier": _fourier,
    "spectral_entropy": _spectral_entropy,
}


def measures_of(config: Config, keys: Sequence[int] | None) -> list[Measure]:
    """`keys` holds the key frequencies, once they are known."""
    chosen = [measure for name, measure in _MEASURES.items() if getattr(config.measure, name)]
    if keys is not None:
        table = build_table(config.task)
        chosen.append(partial(_ablated_losses, keys, table.labels[: table.tokens]))
    return [np.errstate(all="ignore")(measure) for measure in chosen]  # a run may diverge
