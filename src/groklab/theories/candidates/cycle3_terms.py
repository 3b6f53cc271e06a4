"""Every term that the third cycle's search could choose. tools/search_theories.py does that.

A term "gap·x" is x times the gap, so it acts only where there is a rule to find.
"""

from math import log10

import numpy as np

from groklab.theories.inputs import Inputs
from groklab.theories.theory import require_clock

HALF_GAP = 0.07  # t_gen forgives 5% of the test rows, so the gap opens just past that
MAX_GAIN = 1.0  # decades by which a size or a scale may count, so that no extrapolation runs away


def _decades(ratio: float) -> float:
    return min(max(log10(ratio), -MAX_GAIN), MAX_GAIN)


def gap(inputs: Inputs) -> float:
    """0 if the test rows follow from training rows like them, and 1 if they need the rule."""
    found = inputs.structure
    # An MLP has no shared embedding to make a symmetry free, and merges like tokens less well.
    left = 1 - (found.inferred if inputs.has_attention else 0.9 * found.voted)
    return left**2 / (left**2 + HALF_GAP**2)


def _with_gap(terms: dict[str, float], inputs: Inputs) -> dict[str, float]:
    size = gap(inputs)
    return terms | {f"gap·{name}": size * value for name, value in terms.items()}


def config_terms(inputs: Inputs) -> dict[str, float]:
    require_clock(inputs)
    config, task, found = inputs.config, inputs.task, inputs.structure
    batch = config["train.batch_size"]
    terms = {
        "lr": log10(config["optimizer.lr"] / 0.002),
        "decay": log10(config["optimizer.weight_decay"] / 2),
        "fraction": log10(inputs.fraction / 0.7),
        "rows": _decades(inputs.training_rows / 400),
        "rows_per_unknown": _decades(inputs.training_rows / task.unknowns / 10),
        "channels": _decades(task.measures.channels / 25),
        "rank_exponent": task.measures.rank_exponent - 1,
        "three_operands": float(task.positions == 3),
        **vars(found),
        "exact_symmetry": float(found.symmetry == 1),
        "exact_mirror": float(found.mirror > 0.9),
        "mlp": float(not inputs.has_attention),
        "width": _decades(config["model.width"] / (512 if inputs.has_attention else 256)),
        "large_init": max(_decades(config["model.init_scale"]), 0),
        "init": _decades(config["model.init_scale"]),
        "layer_norm": float(config.get("model.norm", "none") != "none"),
        "slow_beta2": float(config["optimizer.beta2"] > 0.99),
        "batches": 0 if batch == "full" else max(_decades(inputs.training_rows / batch), 0),
    }
    return {"log_A": 1, "gap": gap(inputs)} | _with_gap(terms, inputs)


def probe_terms(inputs: Inputs) -> dict[str, float]:
    """Those of the config, and what the trace shows at the window's end and half of it."""
    trace = inputs.probe
    assert trace
    losses = np.log10(np.add(trace["test_loss"], 0.01))
    errors = np.log10(np.subtract(1.02, trace["test_acc"]))
    half = len(losses) // 2
    terms = {
        "test_acc": trace["test_acc"][-1],
        "test_error": errors[-1],
        "test_error_fall": errors[half] - errors[-1],
        "test_loss": losses[-1] - losses[0],
        "test_loss_fall": losses[half] - losses[-1],
        "test_loss_from_peak": losses.max() - losses[-1],
        "train_acc": trace["train_acc"][-1],
        "train_loss": log10(trace["train_loss"][-1] + 1e-4) - losses[0],
        "unfitted": float(np.mean(np.less(trace["train_acc"], 0.99))),
        "norm": log10(trace["weight_norm"][-1] / trace["weight_norm"][0]),
        "norm_fall": log10(trace["weight_norm"][half] / trace["weight_norm"][-1]),
    }
    return config_terms(inputs) | _with_gap(terms, inputs)


def small_and_hasty(inputs: Inputs) -> dict[str, float]:
    """The pilot: the same task, split and seed, in a smaller model at high, fixed rates."""
    config = inputs.config
    if not inputs.has_attention:
        sizes = {"model.width": max(1, config["model.width"] // 2)}
    else:
        heads = config["model.heads"]
        sizes = {
            "model.width": min(config["model.width"], 128),
            "model.d_model": min(config["model.d_model"], heads * max(1, 32 // heads)),
        }
    lr = 0.01 if inputs.has_attention else 0.03
    return sizes | {"optimizer.lr": lr, "optimizer.weight_decay": 1}


def pilot_terms(inputs: Inputs) -> dict[str, float]:
    """Those of the config, and how far the pilot came, in clocks of its own."""
    assert inputs.pilots
    pilot, t_gen = inputs.pilots[0]
    assert pilot.probe
    steps, accuracy = np.array(pilot.probe["step"]), np.array(pilot.probe["test_acc"])

    def clocks_to(threshold: float) -> float:
        """A pilot that falls short counts as reaching it at its last step."""
        reached = steps[accuracy >= threshold]
        return log10(max(reached[0] if len(reached) else steps[-1], 5) * pilot.decay_rate)

    terms = {
        "pilot_to_50": clocks_to(0.5),
        "pilot_to_80": clocks_to(0.8),
        "pilot_to_90": clocks_to(0.9),
        "pilot_to_95": clocks_to(0.95),
        "pilot_censored": float(t_gen is None),
        "pilot_shortfall": max(0.95 - accuracy.max(), 0),
        "pilot_error": log10(1.02 - min(accuracy.max(), 0.95)),
    }
    return config_terms(inputs) | _with_gap(terms, inputs)
