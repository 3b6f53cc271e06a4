"""A program written against release a64f517, which made the other files of this folder.

It runs in this folder, and prints the ids of its runs. Its functions are hashed: do not edit them.
"""

import json
from pathlib import Path

import jax
import optax

import groklab

TINY = "task.p=5", "model.width=4", "train.steps=6"


def product(p):
    return [(a, b, a * b % p) for a in range(p) for b in range(p)]


def lookup(shape, scale=0.1):
    def init(key):
        return {"table": scale * jax.random.normal(key, (shape.tokens, shape.classes))}

    def apply(weights, operands):
        return weights["table"][operands].sum(axis=1)

    return init, apply


def lion(lr, weight_decay, fast=0.9):
    return optax.lion(lr, fast, weight_decay=weight_decay)


def spread(runs):
    return runs["norm"].max() - runs["norm"].min()


groklab.register_task("product", product)
groklab.register_model("lookup", lookup)
groklab.register_optimizer("lion", lion)
groklab.register_statistic("spread", spread)

if __name__ == "__main__":
    runs = [
        *groklab.sweep(*TINY, "task.name=modadd,product", "model.kind=onehot_mlp,lookup"),
        groklab.train(*TINY, "optimizer.name=lion"),
        groklab.train(*TINY, "task.table=table.csv", "measure.save_weights=end"),
        groklab.train(*TINY, "train.batch_size=4", "intervention.grokfast=2"),
    ]
    study = groklab.Study("study")
    if not Path("study/locks").exists():
        study.lock()
        study.run()
        study.report()
    print(json.dumps([run.id for run in runs]))
