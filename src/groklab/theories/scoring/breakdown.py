"""Scores within parts of a set of runs, and those of forecasts from curves."""

from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from groklab.theories.fitting.cases import Case
from groklab.theories.fitting.chance import calibration
from groklab.theories.scoring.noise import Noise
from groklab.theories.scoring.scores import MAIN_TOLERANCE, Answer, Answered, coverage, hit_share
from groklab.theories.scoring.views import BASELINES, VIEWS

LATE_CUT = 1000  # by then, waiting has begun to cost something
MARGINS = (1, 1.3, 1.8)  # times the critical fraction
_MARGIN_NAMES = ("below it", "1 to 1.3 times", "1.3 to 1.8 times", "over 1.8 times")


def _architecture(case: Case, _: Answer) -> str:
    config = case.inputs.config
    if not case.inputs.has_attention:
        return str(config["model.kind"])
    if config["model.layers"] > 1:
        return "transformer, two layers"
    return "transformer" if config["model.norm"] == "none" else "transformer, with a norm"


def _margin(case: Case, answer: Answer) -> str:
    if not answer.critical_fraction:
        return "likely at any" if answer.chances and answer.chances[-1] > 0.5 else "unlikely at any"
    return _MARGIN_NAMES[bisect(MARGINS, case.inputs.fraction / answer.critical_fraction)]


PARTS: Mapping[str, Callable[[Case, Answer], str]] = {
    "architecture": _architecture,
    "distance from the predicted critical fraction": _margin,
}


def budget_calibration(answers: Iterable[Answer]) -> dict[str, Any] | None:
    """Of the chance within each run's whole budget. No answer counts as a chance of a half."""
    return calibration(
        [(a.chances[-1] if a.chances else 0.5, a.t_gen is not None) for a in answers]
    )


def _row(tested: Sequence[Answered], rivals: Mapping[str, list[Answer]], noise: Noise) -> Any:
    answers = [answer for _, answer in tested]
    attention = [case.inputs.has_attention for case, a in tested if a.t_gen is not None]
    return {
        "n": len(answers),
        "n_generalised": len(attention),
        "shares": {
            name: hit_share(theirs, MAIN_TOLERANCE, "strict") for name, theirs in rivals.items()
        },
        "ceiling": noise.ceiling(MAIN_TOLERANCE, attention) if attention else None,
        "interval_coverage": coverage(answers),
        "calibration": budget_calibration(answers),
    }


def breakdown(
    by_theory: Mapping[str, Sequence[Answered]], tested: str, noise: Noise
) -> dict[str, dict[str, Any]]:
    """Every theory has an answer for the same cases, in the same order."""
    found: dict[str, dict[str, Any]] = {}
    for part, label_of in PARTS.items():
        labels = [label_of(*answered) for answered in by_theory[tested]]
        for label in sorted(set(labels)):
            chosen = [i for i, own in enumerate(labels) if own == label]
            rivals = {name: [own[i][1] for i in chosen] for name, own in by_theory.items()}
            row = _row([by_theory[tested][i] for i in chosen], rivals, noise)
            found.setdefault(part, {})[label] = row
    return found


def forecast_scores(answers: Sequence[Answer], tolerance: float = MAIN_TOLERANCE) -> dict[str, Any]:
    """Of each view and each baseline, on the same cuts."""
    cuts = [(c.at, {**c.answers, "config_alone": own}) for own in answers for c in own.cuts]

    def scored(name: str) -> dict[str, Any]:
        own, late = ([c[name] for at, c in cuts if at >= first] for first in (0, LATE_CUT))
        return {
            "n": sum(answer.t_gen is not None for answer in own),
            "n_late": sum(answer.t_gen is not None for answer in late),
            "runs": sum(bool(answer.cuts) for answer in answers if answer.t_gen is not None),
            "tolerance": tolerance,
            "share": hit_share(own, tolerance, "strict"),
            "share_late": hit_share(late, tolerance, "strict"),
            "interval_coverage": coverage(own),
            "calibration": budget_calibration(own) if any(a.chances for a in own) else None,
        }

    return {name: scored(name) for name in (*VIEWS, *BASELINES)}
