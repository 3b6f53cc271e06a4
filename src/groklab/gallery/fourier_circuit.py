"""The waves in a one-layer transformer that adds, after Nanda et al. (2023), arXiv 2301.05217."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

import groklab

KEYS = 5
PURE_SHARE = 0.85

Floats = NDArray[np.float64]


def _loss(logits: Floats, labels: NDArray[np.intp]) -> float:
    return float((special.logsumexp(logits, axis=1) - logits[range(len(labels)), labels]).mean())


def _explained_by_cosines(logits: Floats, labels: NDArray[np.intp], waves: Floats) -> Floats:
    """For each frequency k, the share of the logits' variance along cos 2πk(a + b − c)/p."""
    p = logits.shape[1]
    centred = logits - logits.mean(axis=1, keepdims=True)
    by_error = np.take_along_axis(centred, (labels[:, None] - np.arange(p)) % p, axis=1)
    return np.asarray((by_error.mean(axis=0) @ np.cos(waves)) ** 2 * 2 / p**2 / centred.var())


def _pure_share(neurons: NDArray[np.float32], p: int) -> float:
    """Of the neurons, those that are nearly a quadratic in the waves of one frequency."""
    power = np.abs(fft.rfft2(neurons.T.reshape(-1, p, p))) ** 2
    k = np.arange(1, (p + 1) // 2)
    at_each = 2 * (power[:, k, 0] + power[:, 0, k] + power[:, k, k] + power[:, -k, k])
    return float((at_each.max(axis=1) > PURE_SHARE * p**4 * neurons.var(axis=0)).mean())


def key_waves(net: groklab.Network) -> dict[str, float]:
    """What the five strongest frequencies explain, and the loss with only them and without them."""
    p = net.config["task.p"]
    rows = np.indices((p, p)).reshape(2, -1).T
    labels, found = rows.sum(axis=1) % p, net.activations(rows, "neurons", "logits")
    neurons, logits = found["neurons"], found["logits"][:, :p].astype(float)
    waves = 2 * np.pi * np.outer(range(p), range(1, (p + 1) // 2)) / p
    shares = _explained_by_cosines(logits, labels, waves)
    keys = np.argsort(-shares)[:KEYS]
    to_logits = (net.weights["block0.down.weight"] @ net.weights["unembed"][:, :p]).astype(float)
    read_out = to_logits @ np.hstack([np.cos(waves[:, keys]), np.sin(waves[:, keys])])
    directions = np.linalg.qr(read_out)[0]
    along = (neurons @ directions) @ (directions.T @ to_logits)
    return {
        "explained": shares[keys].sum(),
        "loss": _loss(logits, labels),
        "loss_with_only": _loss(logits - neurons @ to_logits + along, labels),
        "loss_without": _loss(logits - along, labels),
        "pure_neurons": _pure_share(neurons, p),
    }
