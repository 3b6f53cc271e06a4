"""A user's optimiser. One that takes parameters first is PyTorch's, and any other is optax's."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from inspect import Parameter
from typing import Any

from groklab.config.entries import Function, keywords_for, options_of, parameters_of, require_call
from groklab.errors import InputError
from groklab.optimisers.entry import RATES, OptimiserEntry, Rates, Roles


def _stated_rates(parameters: Sequence[Parameter]) -> dict[str, float]:
    stated = {parameter.name: parameter.default for parameter in parameters}
    if isinstance(betas := stated.get("betas"), tuple):
        stated |= dict(zip(("beta1", "beta2"), betas, strict=False))
    return {name: float(stated[name]) for name in RATES if type(stated.get(name)) in (int, float)}


@lru_cache(maxsize=32)
def plugin_optimiser(function: Function) -> OptimiserEntry:
    parameters = parameters_of(function)
    names = [parameter.name for parameter in parameters]
    if "lr" not in names:
        raise InputError(
            f"must take lr, and may take {', '.join(RATES[1:])}. For example: "
            "lambda params, lr: torch.optim.Adamax(params, lr), or lambda lr: optax.lion(lr)"
        )
    is_torch = names[0] not in RATES and parameters[0].default is parameters[0].empty
    taken = [name for name in names if name in RATES]
    betas = ["beta1", "beta2"] * (is_torch and "betas" in names)
    require_call(function, ["params"] * is_torch, taken + ["betas"] * bool(betas))
    options = options_of("optimizer", [p for p in parameters if p.name not in (*RATES, "betas")])

    def keywords(rates: Rates) -> dict[str, Any]:
        given = {name: rates[name] for name in taken}
        given |= {"betas": tuple(rates[name] for name in betas)} if betas else {}
        return given | keywords_for(function, {name: rates[name] for name in options})

    def torch(named: Mapping[str, Any], rates: Rates, _: Roles) -> list[Any]:
        return [function(list(named.values()), **keywords(rates))]

    return OptimiserEntry(
        keys=(*taken, *betas),
        options=options,
        defaults=_stated_rates(parameters) if is_torch else {},
        plugin=function,
        optax=None if is_torch else lambda rates, _: function(**keywords(rates)),
        torch=torch if is_torch else None,
    )
