"""A GRU in PyTorch: a sweep to explore, and then a locked study on fresh seeds."""

from pathlib import Path

import torch

import groklab


class GRU(torch.nn.Module):
    def __init__(self, shape, hidden=48, dropout=0.0):  # these become model.hidden, model.dropout
        super().__init__()
        self.embed = torch.nn.Embedding(shape.tokens, hidden)
        self.gru = torch.nn.GRU(hidden, hidden, batch_first=True)
        self.drop, self.read = torch.nn.Dropout(dropout), torch.nn.Linear(hidden, shape.classes)

    def forward(self, tokens):
        return self.read(self.drop(self.gru(self.embed(tokens))[0][:, -1]))


groklab.register_model("gru", GRU)

if __name__ == "__main__":
    here, study = Path(__file__).parent, groklab.Study(Path(__file__).parent)
    base = "model.kind=gru", "task.p=17", "task.train_fraction=0.9", "optimizer.lr=0.02"
    pilot = groklab.sweep(*base, "model.hidden=32,48", "train.steps=2000", store=here / "pilot")
    print(pilot.cells()[["model.hidden", "t_mem", "t_gen"]])
    if not (here / "locks").exists():
        study.lock(stores=[here / "pilot"])
    study.run()
    print(study.report()["hypotheses"][0]["verdict"], study.verify().ok)
