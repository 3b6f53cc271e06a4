"""Formulas over a run's quantities. Whatever touches an undefined value is undefined."""

import ast
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from groklab.errors import InputError
from groklab.parsing.expressions import QUOTE, SHARED_OPERATORS, Language, Lookup
from groklab.runs.trace import Curve
from groklab.tasks.dataset import Array


def _is_undefined(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _strict(function: Callable[..., Any]) -> Callable[..., float]:
    def apply(*values: Any) -> float:
        if any(map(_is_undefined, values)):
            return math.nan
        try:
            return float(function(*values))
        except (ArithmeticError, ValueError):  # 1 / 0, ln(0)
            return math.nan

    return apply


def _settled_by(decisive: bool) -> Callable[[Any, Any], float]:
    """Three-valued logic: "false and undefined" is false, and "true or undefined" is true."""

    def combine(*values: Any) -> float:
        if any(not _is_undefined(value) and bool(value) == decisive for value in values):
            return float(decisive)
        return math.nan if any(map(_is_undefined, values)) else float(not decisive)

    return combine


def _constant(value: Any) -> float | str:
    if not isinstance(value, int | float | str):
        raise InputError(f"{value!r} is neither a number nor text.")
    return value.lower() if isinstance(value, str) else value


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: lambda a, b: +a + +b,  # the unary plus refuses text, which + and * would accept
    ast.Sub: operator.sub,
    ast.Mult: lambda a, b: +a * +b,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    **SHARED_OPERATORS,
}
_UNARY: dict[str, Callable[..., Any]] = {
    "ln": math.log,
    "log10": math.log10,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "abs": abs,
}


def _at(curve: Curve, step: float) -> float:
    return np.interp(step, *curve, left=math.nan, right=math.nan)


def _first(steps: Array) -> float:
    return float(steps[0]) if len(steps) else math.nan


_OF_CURVES: dict[str, tuple[int, Callable[..., Any]]] = {
    "at": (2, _at),
    "last": (1, lambda curve: curve[1][-1]),
    "lowest": (1, lambda curve: curve[1].min()),
    "highest": (1, lambda curve: curve[1].max()),
    "first_below": (2, lambda curve, level: _first(curve[0][curve[1] < level])),
    "first_above": (2, lambda curve, level: _first(curve[0][curve[1] > level])),
}
_FORMULAS = Language(
    constant=_constant,
    operators={node: _strict(function) for node, function in _OPERATORS.items()}
    | {ast.And: _settled_by(False), ast.Or: _settled_by(True)},
    functions={name: ([1], _strict(function)) for name, function in _UNARY.items()}
    | {"min": ([2], _strict(min)), "max": ([2], _strict(max))}
    | {name: ([count], _strict(function)) for name, (count, function) in _OF_CURVES.items()},
    readers=_OF_CURVES,
)


def compile_formula(text: str, names: Collection[str]) -> Callable[[Lookup], float]:
    evaluate = _FORMULAS.compile(text, names)

    def number(lookup: Lookup) -> float:
        try:
            value = float(evaluate(lookup))
        except (TypeError, ValueError, OverflowError):
            raise InputError(f"{text!r} does not give a number: it calculates with text.") from None
        return value if math.isfinite(value) else math.nan

    return number


def names_in(text: str, names: Collection[str]) -> set[str]:
    asked: set[str] = set()

    def lookup(name: str) -> float:
        asked.add(name)
        return math.nan

    _FORMULAS.compile(text, names)(lookup)
    return asked


def columns_in(text: str, names: Collection[str]) -> set[str]:
    """Those that a formula reads, as at("rank", t_gen) reads rank."""
    return {name.removeprefix(QUOTE) for name in names_in(text, names) if name.startswith(QUOTE)}
