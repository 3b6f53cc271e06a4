"""The waves in a quadratic MLP's weights, after Gromov (2023), arXiv 2301.02679."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

import groklab


def _spectra(net: groklab.Network) -> NDArray[np.complex128]:
    """[3, frequency, neuron]: of the weights from a, from b and to the classes."""
    tables = *np.split(net.weights["hidden0.weight"], 2), net.weights["readout.weight"].T
    return np.fft.fft(np.array(tables, float), axis=1)


def _accuracy_of_waves(
    net: groklab.Network, frequencies: NDArray[np.intp], phases: NDArray[np.float64]
) -> float:
    """On the test rows, with each neuron's three tables replaced by unit cosines."""
    p = net.config["task.p"]
    a, b, c = np.cos(2 * np.pi * np.outer(range(p), frequencies) / p + phases[:, None])
    waves = net.with_weights({"hidden0.weight": np.vstack([a, b]), "readout.weight": c.T})
    return waves.evaluate()["test_acc"]


def neuron_waves(net: groklab.Network) -> dict[str, float]:
    """How nearly each neuron is three cosines of one frequency, whose phases obey φ₁ + φ₂ = φ₃."""
    spectra = _spectra(net)
    power, p = np.abs(spectra) ** 2, spectra.shape[1]
    strongest = 1 + power[:, 1 : p // 2 + 1].argmax(axis=1)
    frequencies = strongest[0]
    phases = np.angle(spectra[:, frequencies, np.arange(len(frequencies))])
    first, second, readout = phases
    return {
        "ipr": ((power / power.sum(axis=1, keepdims=True)) ** 2).sum(axis=1).mean(),
        "one_frequency": (strongest == frequencies).all(axis=0).mean(),
        "alignment": np.cos(first + second - readout).mean(),
        "own_phases_acc": _accuracy_of_waves(net, frequencies, phases),
        "summed_phases_acc": _accuracy_of_waves(
            net, frequencies, np.array([first, second, first + second])
        ),
        "shuffled_phases_acc": _accuracy_of_waves(
            net, frequencies, np.array([first, second, np.roll(readout, 1)])
        ),
    }
