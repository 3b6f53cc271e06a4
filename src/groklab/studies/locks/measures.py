"""The measures that a study's hypotheses read, and whether the user's own are still as locked."""

from collections.abc import Iterator

import numpy as np

from groklab.config.moments import Moments
from groklab.config.randomness import Stream, random_state
from groklab.config.schema import Config
from groklab.engine.choosing import starting_network
from groklab.errors import InputError, unknown
from groklab.networks.network import Network, forward_of
from groklab.networks.registry import MEASURES, measure_behind, measured, unknown_measure
from groklab.plugins.constants import constants_of, source_hash
from groklab.plugins.witness import Witness, difference, recorded
from groklab.studies.documents import Document
from groklab.studies.hypotheses.statistics import columns_read_by
from groklab.studies.hypotheses.verdicts import covered_configs, measures_read_by
from groklab.studies.protocol.schema import Protocol

STUDY_MOMENTS = Moments.of("log:12")  # verdicts depend on these steps, so they never change


def wanted_measures(protocol: Protocol) -> dict[str, set[str]]:
    """By run id."""
    wanted: dict[str, set[str]] = {}
    for hypothesis in (h for h in protocol.hypotheses if columns_read_by(h.statistic)):
        for config in covered_configs(protocol, hypothesis):
            if names := measures_read_by(hypothesis, config):
                wanted.setdefault(config.id, set()).update(names)
    return wanted


def _uses(protocol: Protocol) -> Iterator[tuple[str, str, Config]]:
    """Each measure and column that a verdict reads, with a run to try it on."""
    for hypothesis in (h for h in protocol.hypotheses if not h.exploratory):
        for column in sorted(columns_read_by(hypothesis.statistic)):
            for config in covered_configs(protocol, hypothesis)[:1]:
                name = measure_behind(column)
                if isinstance(config, Config) and name in measures_read_by(hypothesis, config):
                    yield name, column, config


def _uneven(net: Network) -> Network:
    """Weights whose sizes span decades, as trained ones do and starting ones do not."""
    random, arrays = random_state(Stream.WITNESS), sorted(forward_of(net).trained)
    scales = {name: 10 ** random.uniform(-3, 0.5, net.weights[name].shape[-1:]) for name in arrays}
    return net.with_weights({name: net.weights[name] * scales[name] for name in arrays})


def _witness(name: str, config: Config) -> Witness:
    start = starting_network(config)
    values = measured(name, start), measured(name, _uneven(start))
    return {key: recorded([found.get(key, np.nan) for found in values]) for key in values[0]}


def locked_measures(protocol: Protocol) -> Document:
    """A measure that fails or lacks a column is refused now, while it can still be mended."""
    found: Document = {}
    for name, column, config in _uses(protocol):
        if name not in MEASURES:
            raise unknown_measure(name)
        if column.lower() not in map(str.lower, values := _witness(name, config)):
            raise unknown("column", column, values)
        if (function := MEASURES[name].plugin) and name not in found:
            if difference(values, _witness(name, config)):
                raise InputError(f"The measure {name} gives another value each time. Seed it.")
            code = {"source": source_hash(function), "constants": constants_of(function)}
            found[name] = code | {"run": config.id, "values": values}
    return found


def changed_measures(protocol: Protocol, lock: Document) -> list[str]:
    """A sentence for each measure that is registered, and is not as locked."""
    changes = {}
    for name, then in lock.get("measures", {}).items():
        if not (function := name in MEASURES and MEASURES[name].plugin):
            continue
        config, now = (
            next(c for c in protocol.configs() if c.id == then["run"]),
            constants_of(function),
        )
        if (
            None not in (then["source"], source := source_hash(function))
            and then["source"] != source
        ):
            changes[name] = "its source"
        elif moved := [n for n, was in then["constants"].items() if now.get(n, was) != was]:
            changes[name] = f"the value of {moved[0]}"
        elif isinstance(config, Config) and difference(then["values"], _witness(name, config)):
            changes[name] = "what it gives on fixed weights"
    return [f"The measure {n!r} has changed since the lock: {what}." for n, what in changes.items()]
