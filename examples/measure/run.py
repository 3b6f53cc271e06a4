"""A measure of your own, on a PyTorch module of your own, in a locked hypothesis."""

from pathlib import Path

import numpy as np
from torch import nn

import groklab


def mlp(shape):
    layers = nn.Embedding(shape.tokens, 32), nn.Flatten(), nn.Linear(64, 128), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(128, shape.classes))


def stable_rank(net):
    singular_values = np.linalg.svd(net.weights["0.weight"], compute_uv=False)  # the embedding's
    return (singular_values**2).sum() / singular_values[0] ** 2


groklab.register_model("mine", mlp)
groklab.register_measure("rank", stable_rank)

if __name__ == "__main__":
    study = groklab.Study(Path(__file__).parent)
    if not (study.path / "locks").exists():
        study.lock()
    print(groklab.measure(study.run(), "rank", at=["mem", "end"]))
    print(study.report()["hypotheses"][0]["verdict"], study.verify().ok)
