"""Theories in which the delay is the time for decay to bring the weight norm down to a target.

Published targets belong to one model each. Here the target is a multiple of the initial norm,
fitted per kind of model.
"""

from math import log
from typing import Any

import numpy as np

from groklab.theories.candidates.probes import memorised_at
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Constants, Terms, Theory, require_clock

_FITTED_KINDS = ("onehot_mlp", "embedding_mlp", "transformer")  # frozen with the constants
_TARGETS = dict.fromkeys((f"ln_target_{kind}" for kind in _FITTED_KINDS), -0.5)


def _terms_from(inputs: Inputs, point: int) -> Terms:
    assert inputs.probe
    norms = inputs.probe["weight_norm"]
    return {
        "start": max(1, inputs.probe["step"][point]),
        "ln_norm": log(norms[point] / norms[0]),
        "rate": inputs.decay_rate,
    } | {name: float(name == f"ln_target_{inputs.config['model.kind']}") for name in _TARGETS}


def _from_window_end(inputs: Inputs) -> Terms:
    require_clock(inputs)
    return _terms_from(inputs, -1)


def _from_memorisation(inputs: Inputs) -> Terms:
    require_clock(inputs)
    return _terms_from(inputs, memorised_at(inputs))


def _distance(terms: Terms, constants: Constants) -> Any:
    return terms["ln_norm"] - sum(constants[name] * terms[name] for name in _TARGETS)


def _descent(terms: Terms, constants: Constants, slowness: float) -> Any:
    delay = slowness * np.maximum(_distance(terms, constants), 0) / terms["rate"]
    return np.log10(terms["start"] + delay)


def _already_below(terms: Terms, constants: Constants) -> str | None:
    below = _distance(terms, constants) <= 0
    return "The norm is already below its target, so this theory has no delay." if below else None


THEORIES = [
    Theory(
        name="norm-transport",
        formula="t = window + ln(w_window / w_c) / (lr·decay)",
        source="Omnigrok: Liu, Michaud and Tegmark, arXiv 2210.01117.",
        tier="probe",
        terms=_from_window_end,
        constants=_TARGETS,
        law=lambda terms, constants: _descent(terms, constants, 1),
        objection=_already_below,
    ),
    Theory(
        name="first-passage",
        formula="t = t_mem + ln(V_mem / V*) / (2κ · lr·decay), where V is the squared norm",
        source="arXiv 2605.18845, whose κ is 0.252.",
        tier="probe",
        terms=_from_memorisation,
        constants=_TARGETS | {"ln_kappa": log(0.252)},
        law=lambda terms, constants: _descent(terms, constants, np.exp(-constants["ln_kappa"])),
        objection=_already_below,
    ),
    Theory(
        name="norm-separation",
        formula="t = t_mem + ln(V_mem / V_post) / (1.41 · lr·decay)",
        source="arXiv 2603.13331.",
        tier="probe",
        terms=_from_memorisation,
        constants=_TARGETS,
        law=lambda terms, constants: _descent(terms, constants, 2 / 1.41),
        objection=_already_below,
    ),
]
