"""Sets the frozen predictions against the held-out runs."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from groklab.errors import Refusal
from groklab.grids.imported import Planned
from groklab.runs.run import Run
from groklab.studies.documents import Document
from groklab.studies.hypotheses.quantities import Answers
from groklab.studies.hypotheses.statistics import OfTheory
from groklab.studies.protocol.schema import Protocol
from groklab.theories.fitting.cases import cases_of
from groklab.theories.fitting.likelihood import Fit, price_of
from groklab.theories.fitting.reading import read_cases, terms_of
from groklab.theories.inputs import inputs_of
from groklab.theories.registry import THEORIES, code_hash_of, witness_of
from groklab.theories.scoring.noise import Noise
from groklab.theories.scoring.scores import (
    Answer,
    Answered,
    answer,
    answer_of,
    chances_of,
    main_rung,
    score,
)
from groklab.theories.theory import Theory

log = logging.getLogger(__name__)


_SHOWN = ("predicted", "refused", "t_gen", "steps", "diverged", "chances")


def as_frozen(entry: Document) -> Theory | None:
    """The theory of a freeze's entry, if its code is here and has not changed."""
    theory = THEORIES.get(entry["theory"].lower())
    if not theory or entry.get("code_sha256") not in (None, code_hash_of(theory)):
        return None
    return theory if "witness" not in entry or entry["witness"] == witness_of(theory) else None


def committed_answers(theory: Theory, fit: Fit, configs: Sequence[Planned]) -> Document:
    """A number per held-out run, or None for a refusal. Other tiers are frozen as procedures."""

    def answer(config: Planned) -> tuple[float | None, list[float] | None]:
        settings = config.settings
        inputs = inputs_of(settings)
        try:
            terms = terms_of(theory, inputs)
            chances = chances_of(theory, fit, terms, inputs, settings.get("train.steps", 1))
            return round(fit.predict(theory, terms), 1), chances
        except Refusal:
            return None, None

    if theory.tier != "config":
        return {"predictions": None}
    answers = list(map(answer, configs))
    chances = {"chances": [chances for _, chances in answers]} if theory.chance else {}
    return {"predictions": [step for step, _ in answers], **chances}


class HeldOut:
    def __init__(self, freeze: Document, protocol: Protocol, runs: Mapping[str, Run]) -> None:
        self.freeze, self.protocol = freeze, protocol
        # A pilot theory may draw on these. Exploratory runs could be added to steer it.
        self.pool = cases_of(runs[c.id] for c in protocol.confirmatory_configs() if c.id in runs)
        self.cases = [case for case in self.pool if case.run.id in freeze["held_out"]]
        self._answered = {entry["theory"]: self._answers(entry) for entry in freeze["theories"]}

    def _answers(self, entry: Document) -> list[Answered] | None:
        found = self._committed(entry) if entry["predictions"] is not None else self._derived(entry)
        return found and [(case, replace(a, interval=entry["interval"])) for case, a in found]

    def _committed(self, entry: Document) -> list[Answered]:
        ids = self.freeze["held_out"]
        steps = dict(zip(ids, entry["predictions"], strict=True))
        chances = dict(zip(ids, entry.get("chances", ()), strict=False))
        return [
            answer_of(
                case, steps[case.run.id], steps[case.run.id] is None, chances.get(case.run.id)
            )
            for case in self.cases
        ]

    def _derived(self, entry: Document) -> list[Answered] | None:
        if not (theory := as_frozen(entry)):
            log.warning("%s is not registered as it was when frozen.", entry["theory"])
            return None
        readings = read_cases(theory, self.cases, self.pool, price_of(theory, entry))
        if theory.pilot:  # leaving a pilot out must not take its run out of the score
            readings = [r if r.terms else replace(r, refused="It has no pilot.") for r in readings]
        return [answer(theory, Fit(**entry["fit"]), reading) for reading in readings]

    def answers(self) -> dict[str, Answers] | None:
        """By run id, for the theories that the hypotheses test. None if that needs absent code."""
        names: dict[str | None, str] = {None: self.freeze["theory"]}
        for statistic in (hypothesis.statistic for hypothesis in self.protocol.hypotheses):
            names |= {n: n for n in statistic.theories()} if isinstance(statistic, OfTheory) else {}
        answered = {name.lower(): found for name, found in self._answered.items()}
        by_run: dict[str, dict[str | None, Answer]] = {case.run.id: {} for case in self.cases}
        for key, name in names.items():
            if (found := answered.get(name.lower(), [])) is None:
                return None
            for case, own in found:
                by_run[case.run.id][key] = own
        return dict(by_run)

    def scores(self, ladder: list[float], only: Collection[str] | None = None) -> list[Document]:
        """The tested theory first, then its rivals from best to worst. `only` holds run ids."""
        noise, scores = Noise(**self.freeze["corpus"]["noise"]), []
        for entry in self.freeze["theories"]:
            if (answers := self._answered[entry["theory"]]) is None:
                continue
            answers = [(case, a) for case, a in answers if only is None or case.run.id in only]
            inside = [a.covered for _, a in answers if a.covered is not None]
            scores.append(
                {key: entry[key] for key in ("theory", "tier")}
                | score(answers, noise if entry["tier"] == "config" else None, ladder)
                | {"interval_coverage": sum(inside) / len(inside) if inside else None}
            )
        tested = self.freeze["theory"]
        return sorted(scores, key=lambda s: (s["theory"] != tested, -(main_rung(s)["strict"] or 0)))

    def summary(self) -> Document:
        """What was frozen, and each held-out run beside its prediction."""
        answers = self._answered[self.freeze["theory"]] or []
        return {key: self.freeze[key] for key in ("theory", "forecast", "overlap_rule")} | {
            "corpus": {
                key: value for key, value in self.freeze["corpus"].items() if key != "domain"
            },
            "runs": [
                {"id": case.run.id, "family": case.family}
                | {key: getattr(found, key) for key in _SHOWN}
                for case, found in answers
            ],
        }
