"""Initial weights. They are drawn in float64, so every precision starts from the same point."""

import math

import numpy as np
from numpy.typing import NDArray

from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config, ModelConfig
from groklab.models.architecture import Architecture, Parameter


def _draw(
    model: ModelConfig, parameter: Parameter, random: np.random.RandomState
) -> NDArray[np.float64]:
    _, shape, role, fan_in = parameter
    if role == "offset" or (role == "bias" and model.init != "torch"):
        return np.zeros(shape)
    match model.init, role:
        case "torch", "embedding":
            return random.standard_normal(shape)
        case "torch", "attention_input":  # Xavier, on the three projections as one matrix
            return random.uniform(-1, 1, shape) * math.sqrt(1.5 / fan_in)
        case "torch" | "uniform", _:
            return random.uniform(-1, 1, shape) / math.sqrt(fan_in)
        case "normal", _:
            std = fan_in**-0.5
        case "nanda", "readout":
            std = shape[1] ** -0.5
        case "nanda", _:
            std = (model.d_model if "d_model" in model.uses else model.width) ** -0.5
        case _:
            std = float(model.init)
    return random.normal(0, std, shape)


def initial_weights(config: Config, architecture: Architecture) -> dict[str, NDArray[np.float64]]:
    if draw := architecture.entry.draw:
        drawn = draw(architecture, config.seed)
        return {name: config.model.init_scale * array for name, array in drawn.items()}
    random = random_state(Stream.WEIGHTS, config.seed)
    return {
        parameter.name: np.ones(parameter.shape)
        if parameter.role == "gain"
        else config.model.init_scale * _draw(config.model, parameter, random)
        for parameter in architecture.parameters()
    }
