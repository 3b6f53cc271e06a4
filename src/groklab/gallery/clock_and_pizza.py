"""A transformer whose attention can be turned down, after Zhong et al. (2023), arXiv 2306.17844."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import groklab

PROBES = 100


def _logits(
    weights: Mapping[str, Tensor], rate: float, firsts: Tensor, seconds: Tensor, rows: Tensor
) -> Tensor:
    """At the second position. Each row picks one vector of `firsts` and one of `seconds`.

    Queries, keys and values depend on one token each, so they are computed before the rows pick.
    """

    def by_head(vectors: Tensor, name: str) -> Tensor:
        return torch.einsum("td,dhe->the", vectors, weights[name])

    a, b = rows.T
    queries = by_head(seconds, "query") / weights["query"].shape[-1] ** 0.5
    scores = torch.einsum("ahe,bhe->abh", by_head(firsts, "key"), queries)
    leads = scores - (by_head(seconds, "key") * queries).sum(-1)
    on_first = leads.flatten(0, 1).index_select(0, a * len(seconds) + b).sigmoid()[..., None]
    attended = (rate * on_first + 1 - rate) * by_head(firsts, "value").index_select(0, a)
    attended = attended + (1 - rate * on_first) * by_head(seconds, "value").index_select(0, b)
    stream = torch.addmm(seconds.index_select(0, b), attended.flatten(1), weights["mix"])
    neurons = torch.addmm(weights["up_bias"], stream, weights["up"]).relu_()
    return torch.addmm(stream + weights["down_bias"], neurons, weights["down"]) @ weights["unembed"]


def _drawn(*shape: int, fan: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / fan**0.5)


class TunableAttention(nn.Module):
    """One layer on two tokens. Each attention weight w becomes rate·w + 1 − rate."""

    def __init__(self, shape: Any, attention_rate: float = 1.0) -> None:
        super().__init__()
        d, heads, width = shape.d_model, shape.heads, shape.width
        if not 0 <= attention_rate <= 1:
            raise ValueError("model.attention_rate must be from 0 to 1")
        if shape.positions != 2 or d % heads:
            raise ValueError("it needs rows of two tokens, and model.heads to divide model.d_model")
        self.rate = attention_rate
        self.embed, self.positions = _drawn(shape.tokens, d, fan=d), _drawn(2, d, fan=d)
        self.query, self.key, self.value = (_drawn(d, heads, d // heads, fan=d) for _ in range(3))
        self.mix = _drawn(d, d, fan=d)
        self.up, self.up_bias = _drawn(d, width, fan=width), nn.Parameter(torch.zeros(width))
        self.down, self.down_bias = _drawn(width, d, fan=d), nn.Parameter(torch.zeros(d))
        self.unembed = _drawn(d, shape.classes, fan=shape.classes)

    def forward(self, rows: Tensor) -> Tensor:
        firsts, seconds = self.embed + self.positions[:, None]
        return _logits(dict(self.named_parameters()), self.rate, firsts, seconds, rows)


def gradient_symmetricity(net: groklab.Network) -> float:
    """The mean cosine between a logit's gradients at the two embeddings, over random (a, b, c)."""
    weights = {name: torch.tensor(array).double() for name, array in net.weights.items()}
    drawn = torch.tensor(np.random.RandomState(0).randint(net.config["task.p"], size=(3, PROBES)))
    vectors = (weights["embed"][drawn[:2]] + weights["positions"][:, None]).requires_grad_()
    probes, rate = torch.arange(PROBES), net.config["model.attention_rate"]
    logits = _logits(weights, rate, vectors[0], vectors[1], torch.stack([probes, probes], 1))
    (gradients,) = torch.autograd.grad(logits[probes, drawn[2]].sum(), vectors)
    return float(torch.cosine_similarity(gradients[0], gradients[1], eps=1e-30).mean())


def distance_irrelevance(net: groklab.Network) -> float:
    """The right logit's spread among rows of equal a − b, over its spread among all rows."""
    p = net.config["task.p"]
    distance, b = np.indices((p, p)).reshape(2, -1)
    a = (b + distance) % p
    right = net.logits(np.column_stack([a, b]))[np.arange(p * p), (a + b) % p].astype(float)
    return float(right.reshape(p, p).std(axis=1).mean() / right.std())
