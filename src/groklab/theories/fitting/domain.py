"""The settings that a fit has seen, and the ways in which a config lies outside them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from groklab.config.keys import OPTIONS, SEED_KEYS
from groklab.errors import Refusal
from groklab.theories.fitting.cases import Case
from groklab.theories.fitting.likelihood import usable
from groklab.theories.fitting.reading import read_cases
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Theory

Domain = dict[str, Any]


def _features(inputs: Inputs) -> dict[str, Any]:
    ignored = (*SEED_KEYS, "task.name", "task.rule", "task.table", "train.mem_threshold")
    settings = {key: value for key, value in inputs.config.items() if key not in ignored}
    sizes = {
        "the number of rows": inputs.task.rows,
        "the number of operands": inputs.task.positions,
    }
    with suppress(Refusal):  # an imported run may not state it
        settings["lr·decay"] = float(f"{inputs.decay_rate:.9g}")
    return settings | sizes


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def fitted_domain(theory: Theory, cases: Sequence[Case]) -> Domain:
    """The families, and for each kind of model, the values that each setting took."""
    fitted = [reading.case.inputs for reading in usable(read_cases(theory, cases))]
    values: dict[str, dict[str, set[Any]]] = {}
    for inputs in fitted:
        for key, value in _features(inputs).items():
            values.setdefault(inputs.config["model.kind"], {}).setdefault(key, set()).add(value)
    return {
        "families": sorted({inputs.family for inputs in fitted}),
        "models": {
            kind: {key: sorted(seen, key=str) for key, seen in keys.items()}
            for kind, keys in sorted(values.items())
        },
    }


def departures(inputs: Inputs, domain: Domain) -> Iterator[str]:
    """A sentence for each setting outside what was fitted for this kind of model."""
    kind = inputs.config["model.kind"]
    if kind not in domain["models"]:
        yield f"No {kind} was among the fitted runs."
        return
    for key, value in _features(inputs).items():
        seen = domain["models"][kind].get(key, [])
        if key in OPTIONS and not seen:
            yield f"The answer does not allow for {key}: no fitted {kind} run had it."
        numbers = list(filter(_is_number, seen))
        inside = _is_number(value) and numbers and min(numbers) <= value <= max(numbers)
        if seen and not inside and value not in seen:
            span = [f"{min(numbers):g} to {max(numbers):g}"] if len(numbers) > 1 else numbers
            fitted = ", ".join(
                str(v).lower() for v in (*span, *(v for v in seen if not _is_number(v)))
            )
            yield f"{key} is {str(value).lower()}, and the fitted {kind} runs had {fitted}."
