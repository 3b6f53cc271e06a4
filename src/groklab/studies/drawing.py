"""The third lock: held-out families from the freeze's hash, with their predictions."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from groklab.config.keys import Settings, flatten, to_config
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config
from groklab.errors import GroklabError, InputError, Refusal
from groklab.studies.documents import Document, differences
from groklab.studies.folder import Folder
from groklab.studies.freezing import committed_answers
from groklab.studies.held_out import as_frozen
from groklab.studies.locks import (
    draw_lock,
    freeze_lock,
    issue_lock,
    protocol_lock,
    refuse_second_issue,
)
from groklab.studies.overlap import earlier_runs, stores_to_search
from groklab.studies.protocol import Draw
from groklab.studies.targets import fitting_configs
from groklab.tasks.generator import new_families
from groklab.tasks.relabelling import KnownFamilies
from groklab.theories.fitting import Fit, price_of
from groklab.theories.inputs import Inputs
from groklab.theories.pilots import planned_pilot
from groklab.theories.sampling import generator_fingerprint, sample_settings
from groklab.theories.theory import Theory

RUNS_PER_SHAPE = 2
TRIES_PER_FAMILY = 20


class _ChangedCodeError(GroklabError):
    """The draw cannot be made here as the freeze meant it."""


def _theory_of(entry: Document) -> Theory:
    if theory := as_frozen(entry):
        return theory
    raise _ChangedCodeError(f"{entry['theory']} is not registered as it was when frozen.")


def _candidates(folder: Folder, plan: Draw, freeze: Document) -> Iterator[list[Config]]:
    """A family's runs at a time."""
    seed = [int(freeze["hash"][start : start + 8], 16) for start in range(0, 64, 8)]
    known = KnownFamilies(c.task for c in fitting_configs(folder) if isinstance(c, Config))
    random = random_state(Stream.SETTINGS, *seed)
    for family in new_families(random_state(Stream.FAMILIES, *seed), known):
        runs = sample_settings(random, family, RUNS_PER_SHAPE)
        yield list(map(to_config, islice(runs, plan.runs_per_family)))


def _held_out(folder: Folder, plan: Draw, freeze: Document) -> tuple[list[Config], list[Config]]:
    """All runs, and the slow ones. A family that would overfill a quota is passed over whole."""
    entry = next(entry for entry in freeze["theories"] if entry["theory"] == freeze["theory"])
    total = plan.families * plan.runs_per_family
    runs: list[Config] = []
    slow: list[Config] = []
    for family in islice(_candidates(folder, plan, freeze), TRIES_PER_FAMILY * plan.families):
        steps = committed_answers(_theory_of(entry), Fit(**entry["fit"]), family)["predictions"]
        late = [
            c for c, step in zip(family, steps, strict=True) if not step or step > plan.quick_steps
        ]
        quick = len(runs + family) - len(slow + late)
        others = sum(config.model.kind != "transformer" for config in runs + family)
        if (
            quick <= plan.max_quick_share * total
            and others <= (1 - plan.min_transformer_share) * total
        ):
            runs, slow = runs + family, slow + late
        if len(runs) == total:
            return runs, slow
    raise GroklabError(f"Refusing: only {len(runs)} of {total} drawn runs fit prediction.draw.")


def _pilots(entry: Document, runs: Iterable[Config]) -> Iterator[Config]:
    theory = _theory_of(entry)
    price = price_of(theory, entry)
    assert price
    for config in runs:
        with suppress(Refusal):
            yield planned_pilot(theory, Inputs._of(flatten(config.resolved())), price)


def _drawn_runs(folder: Folder, plan: Draw, freeze: Document) -> dict[str, list[Settings]]:
    if protocol_lock(folder)["generator"] != generator_fingerprint():
        raise _ChangedCodeError("The generator of families is not the one that was locked.")
    runs, slow = _held_out(folder, plan, freeze)
    pilots = [
        pilot
        for entry in freeze["theories"]
        if entry["pricing"] and any(g.drawn == "pilots" for g in folder.protocol.runs.values())
        for pilot in _pilots(entry, runs)
    ]
    groups = {"all": runs, "slow": slow, "pilots": pilots}
    return {name: [flatten(c.resolved()) for c in configs] for name, configs in groups.items()}


def draw_held_out(folder: Folder, other_stores: Iterable[str | Path] = ()) -> Document:
    plan = folder.protocol.prediction and folder.protocol.prediction.draw
    if not plan:
        raise InputError(f"{folder.protocol_path} has no [prediction.draw], so nothing is drawn.")
    refuse_second_issue(folder, "draw")
    if not (freeze := freeze_lock(folder)):
        raise GroklabError(
            f"Refusing: the draw's seed comes from `groklab study freeze {folder.path}`."
        )
    runs = _drawn_runs(folder, plan, freeze)
    configs = sorted(map(to_config, runs["all"]), key=lambda config: config.id)
    trained = [*configs, *map(to_config, runs["pilots"])]
    content = {
        "freeze_lock": freeze["hash"],
        "already_seen": earlier_runs(trained, stores_to_search(folder, other_stores), "held-out"),
        "runs": runs,
        "held_out": [config.id for config in configs],
        "theories": _answers(freeze, configs),
    }
    return issue_lock(folder, "draw", content)


def _answers(freeze: Document, configs: list[Config]) -> Document:
    return {
        entry["theory"]: committed_answers(_theory_of(entry), Fit(**entry["fit"]), configs)
        for entry in freeze["theories"]
        if entry["tier"] == "config"
    }


def check_draw(folder: Folder) -> str | None:
    """Draws again, and raises if the lock holds anything else. Returns a note on what was done."""
    lock, freeze, prediction = draw_lock(folder), freeze_lock(folder), folder.protocol.prediction
    if not (lock and freeze and prediction and prediction.draw):
        return None
    try:
        runs = _drawn_runs(folder, prediction.draw, freeze)
        configs = sorted(map(to_config, runs["all"]), key=lambda config: config.id)
        again = {
            "runs": runs,
            "held_out": [c.id for c in configs],
            "theories": _answers(freeze, configs),
        }
    except (_ChangedCodeError, InputError) as error:
        return f"The draw was not repeated. {error}"
    # Predictions are rounded, and another machine may round one the other way.
    if changed := differences({key: lock[key] for key in again}, again, 0.005):
        raise GroklabError(
            f"{folder.lock_path('draw')} is not what the freeze gives, at {changed[0]}."
        )
    return "The draw and its predictions follow from the freeze's hash."
