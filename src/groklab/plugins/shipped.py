"""The plug-ins that ship with groklab. Each is imported when its name is first asked for."""

import re
from collections.abc import Callable
from importlib import import_module
from importlib.resources import files
from typing import Any, NamedTuple

from groklab.plugins.calling import blamed_on

PACKAGE = "groklab.gallery"
OWN_PREFIX = "my_"  # a copy registers other names, so that no lock can mistake one for the other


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


def _is_named(name: str, text: str) -> bool:
    return bool(re.search(rf"""["']{name}["'.]""", text))


def uses_own_names(protocol: str) -> bool:
    return any(_is_named(OWN_PREFIX + plugin.name, protocol) for plugin in SHIPPED)


def _editable_copy(module: str) -> str:
    source = (files(PACKAGE) / f"{module}.py").read_text(encoding="utf-8")
    calls = (
        f'groklab.register_{plugin.section}("{OWN_PREFIX}{plugin.name}", {plugin.attribute})\n'
        for plugin in SHIPPED
        if plugin.module == module
    )
    hint = "# To use this copy, put these names in study.toml and give this file as --plugin."
    return f"{source}\n\n{hint}\n{''.join(calls)}"


def editable_copies(protocol: str) -> dict[str, str]:
    """By file name, the code of the plug-ins that a protocol's text names, ready for --plugin."""
    modules = {plugin.module for plugin in SHIPPED if _is_named(plugin.name, protocol)}
    return {f"{module}.py": _editable_copy(module) for module in sorted(modules)}
