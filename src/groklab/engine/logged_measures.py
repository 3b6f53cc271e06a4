"""The columns that the keys under `measure.` add to a trace, at each logged step."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from groklab.config.schema import Config
from groklab.networks import measures
from groklab.networks.fourier import LogitWaves, cross_entropy, embedding_of
from groklab.networks.network import Network, forward_of

Columns = Callable[[Network], Mapping[str, float]]

_BY_KEY: dict[str, Columns] = {
    "layer_norms": lambda net: {f"norm.{n}": v for n, v in measures.layer_norms(net).items()},
    "fourier": lambda net: {"fourier_concentration": measures.concentration_of(embedding_of(net))},
    "spectral_entropy": lambda net: {"spectral_entropy": measures.spectral_entropy(net)},
}


def _ablated_losses(keys: Sequence[int], net: Network) -> dict[str, float]:
    waves = LogitWaves(net)
    return {
        "restricted_loss": cross_entropy(*waves.restricted(keys)),
        "excluded_loss": cross_entropy(*waves.excluded(keys, forward_of(net).data.train)),
    }


def logged_measures(config: Config, keys: Sequence[int] | None) -> list[Columns]:
    """`keys` holds the key frequencies, once they are known."""
    chosen = [columns for name, columns in _BY_KEY.items() if getattr(config.measure, name)]
    if keys is not None:
        chosen.append(partial(_ablated_losses, keys))
    return [np.errstate(all="ignore")(columns) for columns in chosen]  # a run may diverge
