"""Which backend trains a config. Only that one's library is imported."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from groklab.config.schema import Config
from groklab.engine.backend import Backend, Device
from groklab.errors import InputError
from groklab.models.plugin import is_torch_module
from groklab.models.registry import architecture_of
from groklab.networks.network import Network
from groklab.optimisers.registry import optimiser_of
from groklab.plugins.calling import TORCH_HINT
from groklab.runs.checkpoint import Arrays


def needs_torch(config: Config) -> bool:
    optimiser, is_module = optimiser_of(config.optimizer), is_torch_module(architecture_of(config))
    if is_module and not optimiser.torch:
        raise InputError(
            "An optax optimiser cannot train a PyTorch module. Register one of PyTorch's, "
            "as in: lambda params, lr: torch.optim.Adamax(params, lr)"
        )
    return is_module or not optimiser.optax


def open_backend(
    configs: Sequence[Config], states: Sequence[Arrays | None], device: Device = "cpu"
) -> Backend:
    if not needs_torch(configs[0]):
        from groklab.engine.jax_backend.backend import JaxBackend

        return JaxBackend(configs, states, device)
    if not find_spec("torch"):
        raise InputError(TORCH_HINT)
    from groklab.engine.torch_backend.backend import TorchBackend

    return TorchBackend(configs[0], states[0], device)


def starting_network(config: Config) -> Network:
    if is_torch_module(architecture_of(config)):
        from groklab.engine.torch_backend.forward import starting_network as start
    else:
        from groklab.engine.jax_backend.forward import starting_network as start
    return replace(start(config), step=0)


def network_at(config: Config, weights: Arrays) -> Network:
    """The model with weights that a run saved."""
    return replace(starting_network(config), weights=weights, step=None)
