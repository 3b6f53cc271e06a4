"""The frozen forecaster's answers, at the same steps of every held-out run."""

from collections.abc import Iterator
from contextlib import suppress

from groklab.errors import Refusal
from groklab.runs.run import columns_of
from groklab.theories.fitting.cases import Case
from groklab.theories.learned.curve_features import curves_until
from groklab.theories.learned.field import FIELD, FieldFit
from groklab.theories.learned.forecaster import Forecaster, config_group, cut_steps
from groklab.theories.scoring.scores import Cut, answer_of, details_of

MAX_ACCURACY = 0.5  # past it, anyone can see what is coming


def cuts_of(case: Case, forecaster: Forecaster, fit: FieldFit) -> Iterator[Cut]:
    config, trace = None, columns_of(case.run)
    with suppress(Refusal):
        config = config_group(fit, FIELD.terms(case.inputs))
    for at in cut_steps(case.run):
        curves = curves_until(trace, at)
        if "test_acc" in curves and curves["test_acc"][1][-1] < MAX_ACCURACY:
            told = forecaster.outlook(curves, case.run.settings, config)
            outlooks = told, forecaster.outlook(curves, {}, None)
            answers = (
                answer_of(case, o.t_gen, False, **details_of(o, case.budget)) for o in outlooks
            )
            yield Cut(at, *(answer for _, answer in answers))
