"""The plug-ins that ship with groklab. Each is imported when its name is first asked for."""

from collections.abc import Callable
from importlib import import_module
from importlib.resources import files
from typing import Any, NamedTuple

from groklab.plugins.calling import blamed_on

PACKAGE = "groklab.gallery"


class Shipped(NamedTuple):
    module: str
    section: str
    name: str
    attribute: str

    def load(self) -> Callable[..., Any]:
        """Raises an InputError if it needs a library that is not installed."""
        with blamed_on(f"The {self.section} {self.name}"):
            return getattr(import_module(f"{PACKAGE}.{self.module}"), self.attribute)  # type: ignore[no-any-return]


def _measure(module: str, name: str) -> Shipped:
    return Shipped(module, "measure", name, name)


SHIPPED = (
    _measure("analytic_solution", "neuron_waves"),
    Shipped("clock_and_pizza", "model", "tunable_attention", "TunableAttention"),
    _measure("clock_and_pizza", "gradient_symmetricity"),
    _measure("clock_and_pizza", "distance_irrelevance"),
    _measure("fourier_circuit", "key_waves"),
    _measure("softmax_collapse", "collapsed_rows"),
    Shipped("sparse_parity", "task", "signed_parity", "signed_parity"),
    _measure("sparse_parity", "active_subnetwork"),
)


def shipped_in(section: str) -> dict[str, Shipped]:
    return {plugin.name: plugin for plugin in SHIPPED if plugin.section == section}


def as_own_file(module: str) -> str | None:
    """A module's source with the calls that register it, as a file for --plugin."""
    calls = [
        f'groklab.register_{plugin.section}("{plugin.name}", {plugin.attribute})\n'
        for plugin in SHIPPED
        if plugin.module == module
    ]
    if not calls:
        return None
    return f"{(files(PACKAGE) / f'{module}.py').read_text(encoding='utf-8')}\n\n{''.join(calls)}"
