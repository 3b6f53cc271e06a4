"""The third cycle's theories, one per tier. tools/search_theories.py chose their terms."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from groklab.theories.candidates import cycle3_terms
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory, require_enough_data

_CLOCK = ("log_A", "gap", "lr", "decay", "gap·lr", "gap·decay")
_LAW = (
    *_CLOCK,
    "mirror",
    "gap·fraction",
    "width",
    "gap·width",
    "large_init",
    "gap·large_init",
    "gap·rows",
)
_PROBE = (
    *_CLOCK,
    "test_loss_fall",
    "gap·mirror",
    "gap·fraction",
    "rows",
    "fraction",
    "gap·slow_beta2",
    "gap·train_acc",
    "test_error_fall",
    "unfitted",
)
_PILOT = (*_LAW, "pilot_to_90")
_CHANCE = (
    "log_A",
    "gap",
    "gap·group_likeness",
    "channels",
    "inferred",
    "rows_per_unknown",
    "mirror",
    "width",
    "gap·batches",
    "gap·decay",
    "lr",
    "gap·rows",
    "gap·channels",
    "gap·voted",
    "gap·fraction",
    "exact_symmetry",
    "gap·symmetry",
)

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


def _theory(
    name: str, candidates: Callable[[Inputs], Terms], timing: Sequence[str], **options: Any
) -> Theory:
    drivers = {
        cause: [term for term in timing if term.removeprefix("gap·").startswith(starts)]
        for cause, starts in _CAUSES.items()
    }
    return Theory(
        name=name,
        formula=f"log10 t = log_A + a constant times each of {', '.join(timing[1:])}",
        source="groklab's third cycle.",
        terms=partial(_chosen, candidates, (*timing, *options.get("chance", ()))),
        constants=dict.fromkeys(timing, 0),
        balance_families=True,
        drivers={cause: terms for cause, terms in drivers.items() if terms},
        **options,
    )


LAW = _theory("cycle3-law", cycle3_terms.config_terms, _LAW, chance=_CHANCE)
THEORIES = [
    LAW,
    _theory(
        "cycle3-probe", cycle3_terms.probe_terms, _PROBE, chance=_CHANCE, tier="probe", window=200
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
