"""Regression on a CSV file: a sweep to explore, and then a locked study on fresh seeds."""

from pathlib import Path

import groklab

here, study = Path(__file__).parent, groklab.Study(Path(__file__).parent)
base = {"task.data": here / "pendulum.csv", "train.mem_loss": 0.003, "train.gen_loss": 0.003}
model = "model.activation=tanh", "model.bias=true", "model.width=64", "model.init_scale=1,4"
rates = "optimizer.lr=0.003", "optimizer.weight_decay=0.1", "train.steps=20000"
pilot = groklab.sweep(base, *model, *rates, store=here / "pilot")
print(pilot.cells()[["model.init_scale", "t_mem", "t_gen"]])
if not (here / "locks").exists():
    study.lock(stores=[here / "pilot"])
study.run()
print(study.report()["hypotheses"][0]["verdict"], study.verify().ok)
