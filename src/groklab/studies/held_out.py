"""Sets the frozen predictions against the held-out runs."""

import logging
from collections.abc import Mapping

from groklab.runs.run import Run
from groklab.studies.documents import Document
from groklab.studies.protocol import Protocol
from groklab.theories.cases import cases_of, read_cases
from groklab.theories.fitting import Fit
from groklab.theories.noise import Noise
from groklab.theories.registry import THEORIES, code_hash_of
from groklab.theories.scoring import (
    Answer,
    Answered,
    answer,
    answer_of,
    errors_of,
    main_rung,
    score,
)

log = logging.getLogger(__name__)


class HeldOut:
    def __init__(self, freeze: Document, protocol: Protocol, runs: Mapping[str, Run]) -> None:
        self.freeze = freeze
        # A pilot theory may draw on these. Exploratory runs could be added to steer it.
        self.pool = cases_of(runs[c.id] for c in protocol.confirmatory_configs() if c.id in runs)
        self.cases = [case for case in self.pool if case.run.id in freeze["held_out"]]

    def _answers(self, entry: Document) -> list[Answered] | None:
        if entry["predictions"] is not None:
            numbers = dict(zip(self.freeze["held_out"], entry["predictions"], strict=True))
            return [answer_of(c, numbers[c.run.id], numbers[c.run.id] is None) for c in self.cases]
        theory = THEORIES.get(entry["theory"].lower())
        if theory is None or entry.get("code_sha256") != code_hash_of(theory):
            log.warning("%s is not registered as it was when frozen.", entry["theory"])
            return None
        fit = Fit(**entry["fit"])
        return [
            answer(theory, fit, reading) for reading in read_cases(theory, self.cases, self.pool)
        ]

    def main_answers(self) -> dict[str, Answer] | None:
        """By run id, for the theory that the study tests. None if that needs absent code."""
        entry = next(e for e in self.freeze["theories"] if e["theory"] == self.freeze["theory"])
        answers = self._answers(entry)
        return None if answers is None else {case.run.id: found for case, found in answers}

    def scores(self, ladder: list[float]) -> list[Document]:
        """The tested theory first, then its rivals from best to worst."""
        noise, scores = Noise(**self.freeze["corpus"]["noise"]), []
        for entry in self.freeze["theories"]:
            if (answers := self._answers(entry)) is None:
                continue
            span = entry["interval"]
            inside = [span[0] <= -error <= span[1] for error in errors_of(answers) if span]
            scores.append(
                {key: entry[key] for key in ("theory", "tier")}
                | score(answers, noise if entry["tier"] == "config" else None, ladder)
                | {"interval_coverage": sum(inside) / len(inside) if inside else None}
            )
        tested = self.freeze["theory"]
        return sorted(scores, key=lambda s: (s["theory"] != tested, -(main_rung(s)["strict"] or 0)))

    def summary(self) -> Document:
        """What was frozen, and each held-out run beside its prediction."""
        answers = self.main_answers() or {}
        return {key: self.freeze[key] for key in ("theory", "forecast", "overlap_rule")} | {
            "corpus": {
                key: value for key, value in self.freeze["corpus"].items() if key != "domain"
            },
            "runs": [
                {"id": case.run.id, "family": case.inputs.family, **vars(answers[case.run.id])}
                for case in self.cases
                if case.run.id in answers
            ],
        }
