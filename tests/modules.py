"""PyTorch plug-ins for the tests."""

import torch
from torch import nn


class Recurrent(nn.Module):
    """Has every kind of state: dropout, BatchNorm, a buffer that is not saved, and a counter."""

    def __init__(self, shape, hidden=12, dropout=0.2):
        super().__init__()
        self.embed = nn.Embedding(shape.tokens, hidden)
        self.lstm = nn.LSTM(hidden, hidden, batch_first=True)
        self.head = nn.Sequential(
            nn.BatchNorm1d(hidden), nn.Dropout(dropout), nn.Linear(hidden, shape.classes)
        )
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.calls = 0

    def forward(self, tokens):
        if self.training:
            self.calls += 1
            self.drift += 1e-3
        last = self.lstm(self.embed(tokens))[0][:, -1]
        return self.head(last) * (1 + self.drift + 1e-3 * self.calls)


class Twin(nn.Module):
    """The built-in `mlp`, from given weights."""

    def __init__(self, weights):
        super().__init__()
        self.hidden0, self.readout = (
            nn.Linear(*weights[f"{name}.weight"].shape, dtype=torch.float64)
            for name in ("hidden0", "readout")
        )
        self.load_state_dict({name: torch.tensor(array.T) for name, array in weights.items()})

    def forward(self, x):
        return self.readout(self.hidden0(x).tanh())


def plain(shape, hidden=12):
    layers = nn.Embedding(shape.tokens, 4), nn.Flatten(), nn.Linear(4 * shape.positions, hidden)
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(hidden, shape.classes))


def per_token(shape):
    return nn.Sequential(nn.Embedding(shape.tokens, 8), nn.Linear(8, shape.classes))


def adamax(params, lr, weight_decay):
    return torch.optim.Adamax(params, lr, weight_decay=weight_decay)
