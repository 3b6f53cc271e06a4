"""What a lock checks in a study that tests a theory."""

from pathlib import Path

from groklab.errors import GroklabError, InputError
from groklab.grids.imported import Planned
from groklab.models.registry import has_attention
from groklab.studies.hypotheses.of_theories import CurveScore, OfTheory, TheoryScore
from groklab.studies.hypotheses.verdicts import covered_configs
from groklab.studies.locks.overlap import refuse_overlap
from groklab.studies.protocol.folder import Folder, earlier_studies
from groklab.studies.protocol.schema import PredictionPlan
from groklab.theories.learned.field import FIELD
from groklab.theories.registry import THEORIES, find_theory
from groklab.theories.scoring.noise import PUBLISHED_NOISE
from groklab.theories.theory import Theory

FIELD_TRANSFORMER_SHARE = 0.3  # 0.56 are drawn, and the dear ones are then drawn again


def fitting_configs(folder: Folder) -> list[Planned]:
    earlier = [
        c for study in earlier_studies(folder) for c in study.protocol.confirmatory_configs()
    ]
    return [*earlier, *folder.protocol.fitting_configs()]


def fitting_stores(folder: Folder) -> list[Path]:
    plan = folder.protocol.prediction
    return [folder.path / path for path in (plan.stores if plan else ())]


def frozen_theories(plan: PredictionPlan) -> dict[str, Theory]:
    """The tested theory and its rivals, by name."""
    named = *(plan.rivals or THEORIES.values()), plan.theory
    return {theory.name: theory for theory in map(find_theory, named)}


def check_prediction_plan(folder: Folder) -> None:
    """Refuses overlapping sets, and a target that seed noise puts out of any theory's reach."""
    protocol = folder.protocol
    assert protocol.prediction
    refuse_overlap(fitting_configs(folder), protocol.held_out_configs())
    main = find_theory(protocol.prediction.theory)
    if protocol.prediction.draw and main.tier != "config":
        raise InputError(
            f"prediction.theory: a draw needs a config theory, which {main.name} is not."
        )
    if protocol.prediction.curves and main is not FIELD:
        raise InputError(f"prediction.curves: the forecaster builds on {FIELD.name} alone.")
    frozen = frozen_theories(protocol.prediction)
    for hypothesis in protocol.hypotheses:
        statistic, rule = hypothesis.statistic, hypothesis.rule
        for theory in map(
            find_theory, statistic.theories() if isinstance(statistic, OfTheory) else ()
        ):
            if theory.name not in frozen:
                raise InputError(f"{hypothesis.name}: {theory.name} is not in prediction.rivals.")
        if isinstance(statistic, CurveScore) and not protocol.prediction.curves:
            raise InputError(f"{hypothesis.name}: a forecast needs prediction.curves = true.")
        if hypothesis.exploratory or not (rule and isinstance(statistic, TheoryScore)):
            continue
        if find_theory(statistic.theory or main).tier != "config":
            continue
        covered = (c.settings for c in covered_configs(protocol, hypothesis))
        attention = [has_attention(settings.get("model.kind")) for settings in covered]
        if draw := protocol.prediction.draw:  # the mix with the highest ceiling that it allows
            runs = draw.families * draw.runs_per_family
            least = FIELD_TRANSFORMER_SHARE if draw.field else draw.min_transformer_share
            attention = [i < least * runs for i in range(runs)]
        ceiling = PUBLISHED_NOISE.ceiling(statistic.tolerance, attention)
        target = max(rule.min or 0, rule.above or 0)
        target /= len(attention) if rule.of == "right" else 1
        if target > ceiling and rule.of != "counted":
            raise GroklabError(
                f"Refusing: {hypothesis.name} asks for {target:g} within ±{statistic.tolerance:g} "
                f"dex, above the noise ceiling of {ceiling:.2f}. Seeds alone scatter these runs so "
                "widely that no theory can do better from the config. Widen the tolerance or "
                "lower the target."
            )
