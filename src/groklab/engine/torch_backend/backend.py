"""Trains one run with PyTorch."""

import os
import platform
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config
from groklab.engine import schedule
from groklab.engine.backend import Device, NoDeviceError, Scores
from groklab.engine.provenance import CPU, JAX_LIBRARIES, provenance
from groklab.engine.torch_backend.attributes import attributes_of, restore_attributes
from groklab.engine.torch_backend.forward import network_of
from groklab.engine.torch_backend.learner import Learner, seed_everything
from groklab.engine.torch_backend.objective import Objective
from groklab.engine.torch_backend.state import packed, unpacked
from groklab.engine.torch_backend.update import Update, total_norm
from groklab.models.plugin import is_torch_module
from groklab.models.registry import architecture_of
from groklab.networks.network import Network
from groklab.runs.checkpoint import Arrays
from groklab.tasks.build import split_data
from groklab.tasks.dataset import Data


def _prepared(device: Device) -> tuple[torch.device, str]:
    """Its rounding depends on the number of threads, so it gets one unless the user says."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
    if device == "cpu":
        return torch.device("cpu"), CPU
    if not torch.cuda.is_available():
        raise NoDeviceError(
            f"device=gpu, but PyTorch {torch.__version__} finds no CUDA GPU on {platform.node()}."
        )
    torch.use_deterministic_algorithms(True, warn_only=True)
    return torch.device("cuda"), f"gpu ({torch.cuda.get_device_name()})"


class TorchBackend:
    lanes = 1
    steps_per_call = 8  # a step of a user's module may be slow, and a slice must end

    def __init__(self, config: Config, arrays: Arrays | None, device: Device) -> None:
        self._config, self._data = config, split_data(config)
        self._device, name = _prepared(device)
        if is_torch_module(architecture_of(config)):
            learner, libraries = Learner(config, self._data, self._device), ["torch", "numpy"]
            self._network = partial(network_of, config, learner, is_training=True)
        else:
            from groklab.engine.torch_backend.bridge import BridgedLearner

            learner = BridgedLearner(config, self._data, self._device)
            libraries, self._network = ["torch", *JAX_LIBRARIES], partial(learner.network, config)
        self.provenance = provenance("torch", None, name, tuple(libraries))
        self._learner = learner
        self._update, self._objective = Update(config, learner), Objective(config, learner)
        self._train = [learner.tensor(array) for array in self._data.train]
        self._test = [learner.tensor(array) for array in self._data.test]
        self._batch_size = schedule.batch_size(config.train, len(self._data.x_train))
        self._first_seed = int(random_state(Stream.DROPOUT, config.seed).randint(2**31))
        if arrays:
            self._restore(unpacked(arrays, self._device))

    def data(self, lane: int) -> Data:
        return self._data

    def take_steps(self, firsts: Sequence[int], count: int) -> None:
        if not self._learner.module.training:
            self._learner.module.train()
        for step in range(firsts[0], firsts[0] + count):
            seed_everything(self._first_seed + step, self._device)
            self._update.step(step, lambda: self._objective.backward(*self._batch(step)))  # noqa: B023

    def scores(self) -> list[Scores]:
        self._learner.module.eval()
        self._update.clear_gradients()
        # cuDNN's recurrent layers have no gradient in evaluation mode.
        with torch.backends.cudnn.flags(enabled=False):
            train = self._objective.score(*self._train)
        with torch.no_grad():
            test = self._objective.score(*self._test)
        weights = self._learner.parameters.values()
        gradients = (tensor.grad for tensor in weights if tensor.grad is not None)
        return [Scores(*train, *test, total_norm(weights), total_norm(gradients))]

    def network(self, lane: int) -> Network:
        return self._network()

    def export(self, lane: int) -> Arrays:
        module = self._learner.module
        return packed(
            {
                "module": module.state_dict(),
                "buffers": {
                    name: dict(m.named_buffers(recurse=False)) for name, m in self._parts()
                },
                "attributes": {name: attributes_of(part) for name, part in self._parts()},
                "frozen": [n for n, t in module.named_parameters() if not t.requires_grad],
                "update": self._update.state(),
            }
        )

    def _restore(self, state: dict[str, Any]) -> None:
        for name, part in self._parts():
            restore_attributes(part, state["attributes"][name])
            for key, tensor in state["buffers"][name].items():  # a state_dict leaves some out
                setattr(part, key, tensor)
        self._learner.module.load_state_dict(state["module"])
        for name, tensor in self._learner.module.named_parameters():
            tensor.requires_grad_(name not in state["frozen"])
        self._update.restore(state["update"])

    def _parts(self) -> list[tuple[str, torch.nn.Module]]:
        return list(self._learner.module.named_modules())

    def _batch(self, step: int) -> list[Tensor]:
        if not self._batch_size:
            return self._train
        batch = schedule.batch_at(step, len(self._train[0]), self._batch_size, self._config.seed)
        rows = torch.from_numpy(batch[batch != schedule.PADDING]).to(self._device)
        return [column.index_select(0, rows) for column in self._train]
