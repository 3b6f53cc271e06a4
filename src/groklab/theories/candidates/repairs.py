"""Second-cycle repairs: the law with a term for the rule's complexity.

The paper gives no formula for its cycle-2 law, only its ingredients, and does not describe its
three failed repairs. These forms are groklab's.
"""

from collections.abc import Callable
from functools import partial
from math import log10

from groklab.tasks.measures import Measures
from groklab.theories.candidates.law import shortest_path
from groklab.theories.inputs import Inputs
from groklab.theories.theory import Terms, Theory, require_clock, require_enough_data


def _terms(complexity: Callable[[Measures], float], inputs: Inputs) -> Terms:
    task = inputs.task
    require_clock(inputs)
    require_enough_data(inputs, task.critical_fraction)
    return {
        # The channel exponent is pinned at −1. Fitted, it trades against the complexity term.
        "fixed": -log10(shortest_path(inputs) * inputs.decay_rate * task.measures.channels),
        "log_A0": 1,
        "v": -log10(inputs.fraction - task.critical_fraction),
        "complexity": complexity(task.measures),
        "order_load": task.measures.order_load,
        "w": log10(task.unknowns / task.classes),
    }


def _repair(name: str, symbol: str, complexity: Callable[[Measures], float], source: str) -> Theory:
    return Theory(
        name=name,
        formula=f"t = A0 · 10^(c·{symbol} + o·order_load) · (U/C)^w "
        "/ (D · lr·decay · channels · (f − f_c)^v)",
        source=source,
        terms=partial(_terms, complexity),
        constants={"log_A0": 0, "v": 1, "complexity": 0, "order_load": 0, "w": 0},
        balance_families=True,
    )


_OURS = "groklab's, in place of a repair that the grokking-step paper does not describe."

THEORIES = [
    _repair("cycle2-law", "q", lambda m: m.rank_exponent, "The grokking-step paper, section 6."),
    _repair("repair-top1", "linear_top1_share", lambda m: m.linear_top1_share, _OURS),
    _repair("repair-erank", "log linear_erank", lambda m: log10(m.linear_erank), _OURS),
    _repair("repair-stability", "stability", lambda m: m.stability, _OURS),
]
