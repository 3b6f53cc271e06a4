"""The second lock: a theory's constants and predictions, committed before the held-out runs."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from groklab.config.keys import flatten
from groklab.errors import GroklabError, InputError, Refusal
from groklab.files import digest
from groklab.runs.run import Run
from groklab.studies.documents import Document
from groklab.studies.evidence import gather_evidence
from groklab.studies.folder import Folder, earlier_studies
from groklab.studies.ledger import trace_hash
from groklab.studies.locks import issue_lock, protocol_lock, refuse_second_issue
from groklab.studies.overlap import OVERLAP_RULE, earlier_runs, stores_to_search
from groklab.studies.targets import check_prediction_plan, fitting_configs
from groklab.theories.cases import cases_of
from groklab.theories.domain import fitted_domain
from groklab.theories.fitting import Fit
from groklab.theories.inputs import Inputs
from groklab.theories.registry import THEORIES, code_hash_of, find_theory
from groklab.theories.theory import Theory
from groklab.theories.validation import leaderboard, measured_noise


def _corpus(folder: Folder) -> list[Run]:
    trained: dict[str, Run] = {}
    for study in (*earlier_studies(folder), folder):
        trained |= gather_evidence(study).sound_runs()
    ids = {config.id for config in fitting_configs(folder)}
    if missing := ids - trained.keys():
        raise GroklabError(
            f"Refusing: {len(missing)} of the {len(ids)} fitting runs are not trained. "
            "`groklab study run` trains them, here and in any earlier study."
        )
    return [trained[id] for id in ids]


def _predictions(theory: Theory, fit: Fit, held_out: Sequence[Inputs]) -> list[float | None] | None:
    """A number per held-out run, or None for a refusal. Other tiers are frozen as procedures."""

    def predict(inputs: Inputs) -> float | None:
        try:
            return round(fit.predict(theory, theory.terms(inputs)), 1)
        except Refusal:
            return None

    return list(map(predict, held_out)) if theory.tier == "config" else None


def freeze_theory(folder: Folder, other_stores: Iterable[str | Path] = ()) -> Document:
    """Every other known theory is frozen too, as a rival, so that none can be added afterwards."""
    protocol = folder.protocol
    if not protocol.prediction:
        raise InputError(f"{folder.protocol_path}: prediction: only a study of a theory is frozen.")
    first_lock = protocol_lock(folder)
    refuse_second_issue(folder, "freeze")
    configs = sorted(protocol.held_out_configs(), key=lambda config: config.id)
    seen = earlier_runs(configs, stores_to_search(folder, other_stores), "held-out")
    check_prediction_plan(folder)
    if not protocol.forecast:
        raise InputError(
            f"{folder.protocol_path}: forecast: give the share that you expect, to freeze."
        )
    runs = _corpus(folder)
    cases = cases_of(runs)
    held_out = [Inputs._of(flatten(c.resolved())) for c in configs]
    theory = find_theory(protocol.prediction.theory)
    entries = leaderboard(THEORIES.values(), cases)
    for entry in entries:
        rival = find_theory(entry["theory"])
        entry["predictions"] = _predictions(rival, Fit(**entry["fit"]), held_out)
        entry["code_sha256"] = code_hash_of(rival)
    content = {
        "protocol_lock": first_lock["hash"],
        "theory": theory.name,
        "forecast": protocol.forecast.model_dump(),
        "overlap_rule": OVERLAP_RULE,
        "already_seen": seen,
        "corpus": {
            "runs": len(runs),
            "families": len({case.inputs.family for case in cases}),
            "traces_sha256": digest({run.id: trace_hash(run) for run in runs}),
            "noise": measured_noise(cases)._asdict(),
            "domain": fitted_domain(theory, cases),
        },
        "held_out": [config.id for config in configs],
        "theories": entries,
    }
    return issue_lock(folder, "freeze", content)
