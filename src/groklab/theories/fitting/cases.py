"""A case is a finished run as the scorer holds it: what a theory may see, apart from the answer."""

import logging
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from groklab.errors import InputError
from groklab.runs.identity import cell_identity, training_identity
from groklab.runs.run import SHORT_ID, Run
from groklab.tasks.relabelling import canonical_hash, outline
from groklab.tasks.table import Table
from groklab.theories.inputs import Inputs, inputs_of

GEN_THRESHOLD = 0.95

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Case:
    run: Run
    inputs: Inputs
    family: str  # the name under which it is split and scored

    @property
    def budget(self) -> int:
        return int(self.run.settings.get("train.steps", self.run.steps))

    @cached_property
    def identity(self) -> Hashable:
        return training_identity(self.run.settings)

    @cached_property
    def cell(self) -> Hashable:
        return cell_identity(self.run.settings)


def cases_of(runs: Iterable[Run]) -> list[Case]:
    """In order of id, so that no result depends on the order in which runs finished."""
    cases = []
    for run in sorted(runs, key=lambda run: run.id):
        if run.status == "crashed":
            continue
        try:
            if run.time_unit != "step":
                raise InputError("It counts epochs. Import it with --steps-per-epoch.")
            if "train.gen_loss" in run.settings:
                raise InputError("Its t_gen is defined by a loss, and not by an accuracy.")
            inputs = inputs_of(run.settings)
        except InputError as error:
            log.warning("Run %s cannot be scored. %s", run.id[:SHORT_ID], error)
            continue
        same_threshold = run.settings["train.gen_threshold"] == GEN_THRESHOLD
        judged = run if same_threshold else run.with_thresholds(gen=GEN_THRESHOLD)
        cases.append(Case(judged, inputs, inputs.family))
    return cases


def with_families_merged(cases: Sequence[Case]) -> list[Case]:
    """Families that share a table, up to renaming, take the name of the one with the most runs."""
    sizes = Counter(case.inputs.family for case in cases)
    tables = {(c.inputs.family, c.inputs.table.sha256()): c.inputs.table for c in cases}
    alike: dict[Hashable, list[tuple[str, Table]]] = {}
    for (family, _), table in tables.items():
        alike.setdefault(outline(table), []).append((family, table))
    groups = {family: {family} for family in sizes}
    for candidates in (c for c in alike.values() if len({family for family, _ in c}) > 1):
        first_with: dict[str, str] = {}
        for family, table in candidates:
            joined = groups[family] | groups[first_with.setdefault(canonical_hash(table), family)]
            groups |= dict.fromkeys(joined, joined)
    names = {name: max(sorted(group), key=sizes.__getitem__) for name, group in groups.items()}
    return [replace(case, family=names[case.inputs.family]) for case in cases]
