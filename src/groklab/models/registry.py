"""The values of model.kind."""

from typing import Any

from groklab.config.entries import Registry
from groklab.config.schema import Config, ModelConfig
from groklab.models.architecture import Architecture
from groklab.models.mlp import EMBEDDING_MLP, MLP, ONEHOT_MLP
from groklab.models.plugin import PLUGIN, plugin_model
from groklab.models.transformer.entry import TRANSFORMER
from groklab.tasks.build import signature_of
from groklab.tasks.dataset import Signature

MODELS = Registry(
    "model",
    {
        "onehot_mlp": ONEHOT_MLP,
        "embedding_mlp": EMBEDDING_MLP,
        "transformer": TRANSFORMER,
        "mlp": MLP,
    },
    plugin_model,
)
FOR_NUMBERS = "mlp"  # the default where the inputs are not tokens


def has_attention(kind: object) -> bool:
    return kind in MODELS and MODELS[str(kind)].has_attention


def sized(model: ModelConfig, signature: Signature) -> Architecture:
    copied = ("kind", "width", "layers", "d_model", "heads", "activation", "bias", "norm")
    stated: dict[str, Any] = vars(model) | model.options
    return Architecture(
        PLUGIN if model.plugin else MODELS[model.kind],  # a worker has no registered names
        signature,
        **{name: stated[name] for name in copied},
        dropout=model.dropout if "dropout" in model.uses else 0.0,
        sinusoidal=model.positions == "sinusoidal",
        options=tuple(model.options.items()),
        plugin=model.plugin,
    )


def architecture_of(config: Config) -> Architecture:
    return sized(config.model, signature_of(config.task))
