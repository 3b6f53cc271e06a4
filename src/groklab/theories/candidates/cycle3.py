"""The third cycle's theories, one per tier. tools/search_theories.py chose their terms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from groklab.theories.candidates import cycle3_terms
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Constants, Terms, Theory, linear, require_enough_data

_CLOCK = "log_A gap lr decay gap·lr gap·decay"
_LAW = (
    f"{_CLOCK} mirror gap·likeness gap·channels gap·fraction width batches "
    "large_init gap·large_init"
)
_PROBE = (
    f"{_CLOCK} test_loss_fall gap·test_loss_fall norm_fall gap·mirror fraction gap·fraction rows "
    "gap·slow_beta2 gap·width"
)
_PILOT = (
    f"{_CLOCK} pilot_to_90 gap·pilot_to_90 pilot_error pilot_shortfall mirror gap·mirror "
    "gap·copied channels gap·fraction width gap·mlp layer_norm"
)
_CHANCE = (
    "log_A gap gap·group_likeness channels gap·channels inferred gap·voted rows_per_unknown "
    "gap·rows mirror rank_exponent width gap·batches lr gap·decay"
)
WINDOW = 200

_CAUSES = {
    "how much of the test set needs the rule itself": ("gap",),
    "the learning rate": ("lr",),
    "the weight decay": ("decay",),
    "how far swapping the operands keeps the answer": ("mirror", "symmetry", "exact_"),
    "the amount of training data": ("fraction", "rows"),
    "the rule's structure": ("group_likeness", "likeness", "channels", "rank_", "three_"),
    "what simple learners get right": ("counted", "voted", "copied", "inferred"),
    "the model": ("width", "mlp", "layer_norm"),
    "the scale of the initial weights": ("init", "large_init"),
    "beta2 and the batch size": ("slow_beta2", "batches"),
    "the first 200 steps": ("test_", "train_", "unfitted", "norm"),
    "the pilot run": ("pilot_",),
}


def _chosen(candidates: Callable[[Inputs], Terms], names: Sequence[str], inputs: Inputs) -> Terms:
    terms = candidates(inputs)
    require_enough_data(inputs, inputs.task.critical_fraction)
    return {name: terms[name] for name in names}


def _past_the_window(terms: Terms, constants: Constants) -> Any:
    """A run that is asked about has not generalised yet."""
    return np.maximum(linear(terms, constants), np.log10(1.25 * WINDOW))


def _theory(
    name: str, candidates: Callable[[Inputs], Terms], chosen: str, odds: str = "", **options: Any
) -> Theory:
    timing, chance = chosen.split(), tuple(odds.split())
    drivers = {
        cause: [term for term in timing if term.removeprefix("gap·").startswith(starts)]
        for cause, starts in _CAUSES.items()
    }
    return Theory(
        name=name,
        formula=f"log10 t = log_A + a constant times each of {', '.join(timing[1:])}",
        source="groklab's third cycle.",
        terms=partial(_chosen, candidates, (*timing, *chance)),
        constants=dict.fromkeys(timing, 0) | {"log_A": 3},
        chance=chance,
        balance_families=True,
        drivers={cause: terms for cause, terms in drivers.items() if terms},
        **options,
    )


LAW = _theory("cycle3-law", cycle3_terms.config_terms, _LAW, _CHANCE)
THEORIES = [
    LAW,
    _theory(
        "cycle3-probe",
        cycle3_terms.probe_terms,
        _PROBE,
        f"{_CHANCE} test_acc test_loss_fall",
        tier="probe",
        window=WINDOW,
        law=_past_the_window,
    ),
    _theory(
        "cycle3-pilot",
        cycle3_terms.pilot_terms,
        _PILOT,
        tier="pilot",
        pilot=cycle3_terms.small_and_hasty,
        priced_by=LAW,
        cost_share=0.1,
    ),
]
