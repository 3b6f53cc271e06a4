"""Sets the frozen predictions against the held-out runs."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from groklab.errors import Refusal
from groklab.grids.imported import Planned
from groklab.runs.run import Run
from groklab.studies.documents import Document
from groklab.studies.held_out.cuts import Cutter
from groklab.studies.hypotheses.of_theories import OfTheory
from groklab.studies.hypotheses.quantities import Answers
from groklab.studies.protocol.schema import Protocol
from groklab.theories.fitting.cases import Case, cases_of
from groklab.theories.fitting.likelihood import price_of, restored
from groklab.theories.fitting.reading import read_cases, terms_of
from groklab.theories.inputs import inputs_of
from groklab.theories.registry import all_theories, code_hash_of, witness_of
from groklab.theories.scoring.breakdown import breakdown, forecast_scores
from groklab.theories.scoring.noise import Noise
from groklab.theories.scoring.scores import (
    Answer,
    Answered,
    Cut,
    answer,
    answer_of,
    coverage,
    details_of,
    main_rung,
    score,
)
from groklab.theories.theory import Theory

log = logging.getLogger(__name__)


_SHOWN = ("predicted", "refused", "t_gen", "steps", "diverged", "chances")
_DETAILS = ("chances", "interval", "critical_fraction")
_STORED_AS = {"interval": "intervals"}  # an entry's "interval" is the one that all its runs share


def as_frozen(entry: Document) -> Theory | None:
    """The theory of a freeze's entry, if its code is here and has not changed."""
    theory = all_theories().get(entry["theory"].lower())
    if not theory or entry.get("code_sha256") not in (None, code_hash_of(theory)):
        return None
    return theory if "witness" not in entry or entry["witness"] == witness_of(theory) else None


def committed_answers(theory: Theory, entry: Document, configs: Sequence[Planned]) -> Document:
    """A number per held-out run, or None for a refusal. Other tiers are frozen as procedures."""
    if theory.tier != "config":
        return {"predictions": None}
    fit = restored(theory, entry)

    def answer(config: Planned) -> Document:
        inputs, budget = inputs_of(config.settings), config.settings.get("train.steps", 1)
        try:
            outlook = fit.outlook(theory, terms_of(theory, inputs), inputs)
        except Refusal:
            return {}
        return {"predictions": round(outlook.t_gen, 1), **details_of(outlook, budget)}

    answers = list(map(answer, configs))
    kept = ["predictions", *["chances"] * bool(theory.chance)]
    kept += [key for key in _DETAILS if any(own.get(key) for own in answers)]
    return {_STORED_AS.get(key, key): [own.get(key) for own in answers] for key in kept}


class HeldOut:
    def __init__(self, freeze: Document, protocol: Protocol, runs: Mapping[str, Run]) -> None:
        self.freeze, self.protocol = freeze, protocol
        # A pilot theory may draw on these. Exploratory runs could be added to steer it.
        self.pool = cases_of(runs[c.id] for c in protocol.confirmatory_configs() if c.id in runs)
        self.cases = [case for case in self.pool if case.run.id in freeze["held_out"]]
        self._answered = {entry["theory"]: self._answers(entry) for entry in freeze["theories"]}

    def _answers(self, entry: Document) -> list[Answered] | None:
        found = self._committed(entry) if entry["predictions"] is not None else self._derived(entry)
        return found and [
            (
                case,
                replace(a, interval=a.interval or entry["interval"], cuts=self._cuts(entry, case)),
            )
            for case, a in found
        ]

    def _cuts(self, entry: Document, case: Case) -> list[Cut]:
        if "forecaster" not in self.freeze or entry["theory"] != self.freeze["theory"]:
            return []
        return self._cutter.cuts(case)

    @cached_property
    def _cutter(self) -> Cutter:
        return Cutter.thawed(self.freeze)

    def _committed(self, entry: Document) -> list[Answered]:
        places = {id: place for place, id in enumerate(self.freeze["held_out"])}
        stored = {key: entry.get(_STORED_AS.get(key, key)) for key in _DETAILS}

        def answered(case: Case) -> Answered:
            step = entry["predictions"][place := places[case.run.id]]
            details = {key: column[place] for key, column in stored.items() if column}
            return answer_of(case, step, step is None, **details)

        return list(map(answered, self.cases))

    def _derived(self, entry: Document) -> list[Answered] | None:
        if not (theory := as_frozen(entry)):
            log.warning("%s is not registered as it was when frozen.", entry["theory"])
            return None
        readings = read_cases(theory, self.cases, self.pool, price_of(theory, entry))
        if theory.pilot:  # leaving a pilot out must not take its run out of the score
            readings = [r if r.terms else replace(r, refused="It has no pilot.") for r in readings]
        fit = restored(theory, entry)
        return [answer(theory, fit, reading) for reading in readings]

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
            scores.append(
                {key: entry[key] for key in ("theory", "tier")}
                | score(answers, noise if entry["tier"] == "config" else None, ladder)
                | {"interval_coverage": coverage(a for _, a in answers)}
            )
        tested = self.freeze["theory"]
        return sorted(scores, key=lambda s: (s["theory"] != tested, -(main_rung(s)["strict"] or 0)))

    def details(self, ladder: list[float]) -> Document:
        """For a draw at the field's settings: the scores by set, by part, and from curves."""
        sets = {n: g for n, g in self.protocol.runs.items() if g.drawn in ("known", "new")}
        tested, noise = self.freeze["theory"], Noise(**self.freeze["corpus"]["noise"])
        answered = {name: found for name, found in self._answered.items() if found}
        details: Document = {}
        if sets and tested in answered:
            ids = {name: {config.id for config in group.configs} for name, group in sets.items()}
            details["scores_by_set"] = {name: self.scores(ladder, ids[name]) for name in sets}
            details["scores_by_part"] = breakdown(answered, tested, noise)
        if "forecaster" in self.freeze and tested in answered:
            details["forecast_scores"] = forecast_scores([a for _, a in answered[tested]])
        return details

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
