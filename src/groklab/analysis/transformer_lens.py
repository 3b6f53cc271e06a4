"""A transformer's weights and config under TransformerLens's names."""

from typing import Any

import numpy as np

from groklab.errors import InputError
from groklab.grids.resolving import to_config
from groklab.models.registry import architecture_of
from groklab.runs.checkpoint import Arrays
from groklab.runs.run import Run


def for_lens(run: Run, weights: Arrays) -> tuple[dict[str, Any], Arrays]:
    model = run.config["model"]
    for key, allowed in (
        ("kind", ["transformer"]),
        ("norm", ["none", "pre"]),
        ("activation", ["relu", "gelu"]),
    ):
        if model[key] not in allowed:
            raise InputError(
                f"TransformerLens has no model.{key}={model[key]}. It takes {' or '.join(allowed)}."
            )
    if "position" not in weights:  # sinusoids are not trained, and so not saved
        built = architecture_of(to_config(run.settings))
        fixed = built.entry.constants(built)["position"]
        weights = weights | {"position": fixed.astype(weights["embed"].dtype)}
    config = _config(model, weights)
    return config, _weights(config, weights)


def _config(model: dict[str, Any], weights: Arrays) -> dict[str, Any]:
    return {
        "n_layers": model["layers"],
        "d_model": model["d_model"],
        "n_heads": model["heads"],
        "d_head": model["d_model"] // model["heads"],
        "d_mlp": model["width"],
        "n_ctx": len(weights["position"]),
        "d_vocab": len(weights["embed"]),
        "d_vocab_out": weights["unembed"].shape[1],
        "act_fn": model["activation"],
        "normalization_type": "LN" if model["norm"] == "pre" else None,
    }


def _weights(config: dict[str, Any], weights: Arrays) -> Arrays:
    """Biases that groklab's model lacks are zero."""
    d, heads, size = config["d_model"], config["n_heads"], config["d_head"]

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, weights["embed"].dtype)

    named = {
        "embed.W_E": weights["embed"],
        "pos_embed.W_pos": weights["position"],
        "unembed.W_U": weights["unembed"],
        "unembed.b_U": zeros(config["d_vocab_out"]),
    }
    norms = {"final_norm": "ln_final"}
    for layer in range(config["n_layers"]):
        ours, theirs = f"block{layer}", f"blocks.{layer}"
        for name, letter in (("query", "Q"), ("key", "K"), ("value", "V")):
            per_head = weights[f"{ours}.{name}"].reshape(d, heads, size)
            named[f"{theirs}.attn.W_{letter}"] = per_head.transpose(1, 0, 2)
            named[f"{theirs}.attn.b_{letter}"] = zeros(heads, size)
        named[f"{theirs}.attn.W_O"] = weights[f"{ours}.output"].reshape(heads, size, d)
        named[f"{theirs}.attn.b_O"] = zeros(d)
        for name, end in (("up", "in"), ("down", "out")):
            named[f"{theirs}.mlp.W_{end}"] = matrix = weights[f"{ours}.{name}.weight"]
            named[f"{theirs}.mlp.b_{end}"] = weights.get(
                f"{ours}.{name}.bias", zeros(len(matrix.T))
            )
        norms |= {f"{ours}.attention_norm": f"{theirs}.ln1", f"{ours}.mlp_norm": f"{theirs}.ln2"}
    for ours, theirs in norms.items() if config["normalization_type"] else ():
        named |= {f"{theirs}.w": weights[f"{ours}.gain"], f"{theirs}.b": weights[f"{ours}.offset"]}
    return named
