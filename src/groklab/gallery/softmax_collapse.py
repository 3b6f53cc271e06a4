"""Softmax collapse, after Prieto et al. (2025), arXiv 2501.04697."""

from __future__ import annotations

import numpy as np

import groklab


def collapsed_rows(net: groklab.Network) -> float:
    """The share of training rows on which Σ exp(logit − largest logit) rounds to 1 in float32."""
    logits = net.logits(net.data.x_train).astype(np.float32)
    totals = np.exp(logits - logits.max(axis=1, keepdims=True)).sum(axis=1)
    return float((totals == 1).mean())
