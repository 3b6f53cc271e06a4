"""Sparse parity and its active subnetwork, after Merrill et al. (2023), arXiv 2303.11873."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

import groklab


def signed_parity(bits: int = 40, k: int = 3, rows: int = 1100) -> groklab.Dataset:
    """Random strings of ±1, whose class is the sign of the product of the first k."""
    if not 1 <= k <= bits:
        raise ValueError(f"task.k must be from 1 to task.bits, which is {bits}")
    signs = np.random.RandomState(0).choice([-1.0, 1.0], (rows, bits))
    return groklab.Dataset(signs, (signs[:, :k].prod(axis=1) > 0).astype(int))


def _incoming_norms(net: groklab.Network) -> NDArray[np.float64]:
    return np.asarray(np.linalg.norm(net.weights["hidden0.weight"], axis=0), float)


def _active_neurons(net: groklab.Network) -> NDArray[np.intp]:
    """The fewest, taken in order of norm, that answer every training row as all of them do."""
    order = np.argsort(-_incoming_norms(net), kind="stable")
    neurons = net.activations(net.data.x_train, "neurons")["neurons"].astype(float)
    for_second_class = np.diff(net.weights["readout.weight"]).reshape(len(order))
    bias = np.diff(net.weights.get("readout.bias", np.zeros(2)))
    answers = bias + np.cumsum((neurons * for_second_class)[:, order], axis=1) > 0
    agrees = (answers == answers[:, -1:]).all(axis=0)
    return order[: agrees.argmax() + 1]


def active_subnetwork(net: groklab.Network) -> dict[str, float]:
    """Its size, and the mean norms of the neurons that end up in it and of the others."""
    norms = _incoming_norms(net)
    wins = np.isin(np.arange(len(norms)), _active_neurons(net.final))
    return {
        "size": len(_active_neurons(net)),
        "winners_norm": norms[wins].mean(),
        "others_norm": norms[~wins].sum() / max(1, (~wins).sum()),
    }
