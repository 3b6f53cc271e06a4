"""The frozen forecaster's answers, at the same steps of every held-out run."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import log10
from typing import Self

import numpy as np

from groklab.config.keys import Settings
from groklab.config.presets import PRESETS
from groklab.errors import GroklabError
from groklab.grids.resolving import to_config
from groklab.runs.run import columns_of
from groklab.runs.trace import Trace
from groklab.studies.documents import Document, differences
from groklab.theories.fitting.cases import Case
from groklab.theories.inputs import Inputs, inputs_of
from groklab.theories.learned.curve_features import curves_until
from groklab.theories.learned.field import FieldFit
from groklab.theories.learned.forecaster import Forecaster, cut_steps, expected_of, seen_of
from groklab.theories.predictor import Outlook
from groklab.theories.scoring.scores import Answer, Cut, answer_of, details_of
from groklab.theories.scoring.views import VIEWS

MAX_ACCURACY = 0.5  # past it, anyone can see what is coming
ROUNDING = 0.002


@dataclass(frozen=True)
class Cutter:
    forecaster: Forecaster
    fit: FieldFit

    def frozen(self) -> Document:
        return {"forecaster": asdict(self.forecaster), "forecaster_witness": self._witness()}

    @classmethod
    def thawed(cls, freeze: Document) -> Self:
        (entry,) = (e for e in freeze["theories"] if e["theory"] == freeze["theory"])
        cutter = cls(Forecaster(**freeze["forecaster"]), FieldFit(**entry["fit"]))
        if differences(freeze["forecaster_witness"], cutter._witness(), ROUNDING):
            raise GroklabError("The forecaster's code has changed since the freeze.")
        return cutter

    def cuts(self, case: Case) -> list[Cut]:
        def answer(outlook: Outlook | None) -> Answer:
            details = details_of(outlook, case.budget) if outlook else {}
            return answer_of(case, outlook.t_gen if outlook else None, not outlook, **details)[1]

        run = case.run
        found = self._outlooks(columns_of(run), run.t_gen or run.steps, run.settings, case.inputs)
        return [Cut(at, {name: answer(o) for name, o in own.items()}) for at, own in found]

    def _outlooks(
        self, trace: Trace, end: float, settings: Settings, inputs: Inputs
    ) -> Iterator[tuple[int, dict[str, Outlook | None]]]:
        forecaster, expected = self.forecaster, expected_of(self.fit, inputs)
        for at in cut_steps(end):
            curves = curves_until(trace, at)
            if "test_acc" in curves and curves["test_acc"][1][-1] < MAX_ACCURACY:
                seen = seen_of(curves, settings, expected)
                views = {n: forecaster.outlook(seen.only(view.groups)) for n, view in VIEWS.items()}
                baselines = {
                    "config_and_wait": Outlook(expected.step_after(at)) if expected else None,
                    "steps_so_far": Outlook(forecaster.usual_multiple * at),
                }
                yield at, views | baselines

    def _witness(self) -> dict[str, dict[str, list[float]]]:
        """Its answers for a made-up run. Forecasts need the runs, so none can be committed."""
        steps, settings = np.arange(1, 1500, 10), to_config(PRESETS["mlp"].settings).settings
        trace = {
            "step": steps,
            "train_acc": np.minimum(steps / 150, 1),
            "test_acc": (steps / 1500) ** 2,
            "train_loss": 3 / steps,
            "test_loss": 4 + np.sin(steps / 400),
            "weight_norm": 30 + 9 * np.sin(steps / 300),
        }

        def figures(found: Outlook) -> list[float]:
            chances = [found.chance(2000), found.chance(1e9)] if found.chance else []
            return [round(x, 4) for x in (log10(found.t_gen), *(found.interval or ()), *chances)]

        return {
            str(at): {name: figures(outlook) for name, outlook in own.items() if outlook}
            for at, own in self._outlooks(trace, 1500, settings, inputs_of(settings))
        }
