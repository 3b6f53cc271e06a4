"""Pre-registers a claim about a PyTorch model, and logs its runs straight into the locked study.

Usage: python examples/pytorch_recorder.py [STEPS]
"""

import sys
from pathlib import Path

import torch
from torch import nn

import groklab

P = 23
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 4000

PROTOCOL = f"""
title = "Does dropout hasten grokking?"
question = "Does dropout of 0.1 cut t_gen by a fifth in my own model?"

[runs.mine]
imported = true
task = {{ name = "modadd", p = {P}, train_fraction = 0.8 }}
model.kind = "my-mlp"
train.steps = {STEPS}
extra.dropout = [0, 0.1]
seed = "0..2"

[[hypotheses]]
name = "H"
claim = "With dropout, t_gen is at most 0.8 of what it is without."
runs = "mine"
statistic = {{ kind = "paired", treated = "extra.dropout > 0" }}
rule = {{ max = 0.8 }}
"""


def train(settings: dict, recorder: groklab.Recorder) -> None:
    torch.manual_seed(settings["seed"])
    pairs = torch.cartesian_prod(torch.arange(P), torch.arange(P))[torch.randperm(P * P)]
    inputs, labels = nn.functional.one_hot(pairs).flatten(1).float(), pairs.sum(1) % P
    cut = int(settings["task.train_fraction"] * P * P)
    dropout = nn.Dropout(settings["extra.dropout"])
    model = nn.Sequential(nn.Linear(2 * P, 128), nn.ReLU(), dropout, nn.Linear(128, P))
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.98), weight_decay=1)
    for step in range(STEPS + 1):
        if step % 25 == 0:
            right = (model.eval()(inputs).argmax(1) == labels).float()
            norm = nn.utils.parameters_to_vector(model.parameters()).norm()
            recorder.log(
                step, train_acc=right[:cut].mean(), test_acc=right[cut:].mean(), weight_norm=norm
            )
        optimiser.zero_grad()
        nn.functional.cross_entropy(model.train()(inputs[:cut]), labels[:cut]).backward()
        optimiser.step()


study = groklab.Study("dropout-study")
if not study.path.exists():
    study.path.mkdir()
    Path(study.path, "study.toml").write_text(PROTOCOL)
    study.lock()
for settings in study.pending():
    with groklab.Recorder(settings, store=study) as recorder:
        train(settings, recorder)
(result,) = study.report()["hypotheses"]
print(f"{result['verdict']}: {result['figures']}")
