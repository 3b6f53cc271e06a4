"""Every theory by name: the built-in ones, and those that a user registers."""

from groklab.config.fingerprint import fingerprint
from groklab.errors import InputError, unknown
from groklab.theories.candidates import (
    baselines,
    empirical,
    kramers,
    law,
    norms,
    probes,
    repairs,
    rivals,
)
from groklab.theories.theory import Theory

_MODULES = (baselines, law, repairs, empirical, rivals, kramers, norms, probes)
BUILT_IN: dict[str, Theory] = {
    theory.name: theory for module in _MODULES for theory in module.THEORIES
}
THEORIES = dict(BUILT_IN)


def register_theory(theory: Theory) -> None:
    """Make a theory available by name to fitting, comparison and studies."""
    if theory.name.lower() in BUILT_IN:
        raise InputError(f"{theory.name} is a built-in theory. Choose another name.")
    THEORIES[theory.name.lower()] = theory


def find_theory(name: str | Theory) -> Theory:
    if isinstance(name, Theory):
        return name
    if name.lower() not in THEORIES:
        raise unknown("theory", name, THEORIES)
    return THEORIES[name.lower()]


def code_hash_of(theory: Theory) -> str | None:
    """Of a user's theory. The built-in ones never change under their names."""
    parts = (
        theory.terms,
        theory.law,
        theory.objection,
        theory.window,
        theory.cost_share,
        theory.pilot,
    )
    return None if theory.name in BUILT_IN else fingerprint(parts)
