"""Formulas over a run's quantities. Whatever touches an undefined value is undefined."""

import ast
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

from groklab.errors import InputError
from groklab.parsing.expressions import SHARED_OPERATORS, Language, Lookup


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
_FORMULAS = Language(
    constant=_constant,
    operators={node: _strict(function) for node, function in _OPERATORS.items()}
    | {ast.And: _settled_by(False), ast.Or: _settled_by(True)},
    functions={name: ([1], _strict(function)) for name, function in _UNARY.items()}
    | {"min": ([2], _strict(min)), "max": ([2], _strict(max))},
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
