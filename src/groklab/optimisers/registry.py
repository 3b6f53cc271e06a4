"""The values of optimizer.name."""

from groklab.config.entries import Registry
from groklab.config.schema import OptimizerConfig
from groklab.optimisers.adam import ADAM_L2, ADAMW
from groklab.optimisers.entry import OptimiserEntry
from groklab.optimisers.muon import MUON
from groklab.optimisers.plugin import plugin_optimiser
from groklab.optimisers.rmsprop import RMSPROP
from groklab.optimisers.sgd import SGD, SGD_MOMENTUM

OPTIMISERS = Registry(
    "optimizer",
    {
        "adamw": ADAMW,
        "adam_l2": ADAM_L2,
        "sgd": SGD,
        "sgd_momentum": SGD_MOMENTUM,
        "rmsprop": RMSPROP,
        "muon": MUON,
    },
    plugin_optimiser,
)


def optimiser_of(config: OptimizerConfig) -> OptimiserEntry:
    """A worker has no registered names, so a plug-in's entry comes from its config."""
    return plugin_optimiser(config.plugin.value) if config.plugin else OPTIMISERS[config.name]


def has_clock(name: object) -> bool:
    return name in OPTIMISERS and OPTIMISERS[str(name)].has_clock
