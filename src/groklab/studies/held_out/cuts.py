"""The frozen forecaster's answers, at the same steps of every held-out run."""

from collections.abc import Iterator

from groklab.runs.run import columns_of
from groklab.theories.fitting.cases import Case
from groklab.theories.learned.curve_features import curves_until
from groklab.theories.learned.field import FieldFit
from groklab.theories.learned.forecaster import Forecaster, Seen, cut_steps, expected_of, seen_of
from groklab.theories.scoring.scores import Answer, Cut, answer_of, details_of
from groklab.theories.scoring.views import VIEWS

MAX_ACCURACY = 0.5  # past it, anyone can see what is coming


def cuts_of(case: Case, forecaster: Forecaster, fit: FieldFit) -> Iterator[Cut]:
    expected, trace = expected_of(fit, case.inputs), columns_of(case.run)

    def answer(seen: Seen) -> Answer:
        outlook = forecaster.outlook(seen)
        return answer_of(case, outlook.t_gen, False, **details_of(outlook, case.budget))[1]

    for at in cut_steps(case.run):
        curves = curves_until(trace, at)
        if "test_acc" in curves and curves["test_acc"][1][-1] < MAX_ACCURACY:
            seen = seen_of(curves, case.run.settings, expected)
            waited = expected.step_after(at) if expected else None
            cut = {name: answer(seen.only(view.groups)) for name, view in VIEWS.items()}
            yield cut | {"config_and_wait": answer_of(case, waited, not waited)[1]}
