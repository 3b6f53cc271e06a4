"""Runs each plug-in for a moment before any run of it is trained or reused."""

from collections.abc import Iterable
from concurrent.futures import Future

from groklab.config.schema import Config
from groklab.engine.witness import has_code, witness_config, witness_of
from groklab.plugins.witness import Witness
from groklab.sweeps.pools import LocalPool
from groklab.sweeps.requests import TrainingError
from groklab.sweeps.worker import WorkerDiedError


def witnesses(configs: Iterable[Config], pool: LocalPool) -> dict[str, Witness | str]:
    """By run id: the witness, or why there is none. `pool` is this machine's cores."""
    asked: dict[Config, Future[Witness]] = {}
    futures = {}
    for config in filter(has_code, configs):
        if (small := witness_config(config)) not in asked:
            asked[small] = pool.call(witness_of, small)
        futures[config.id] = asked[small]
    return {id: _outcome(future) for id, future in futures.items()}


def _outcome(future: Future[Witness]) -> Witness | str:
    try:
        return future.result()
    except (TrainingError, WorkerDiedError) as error:
        return str(error)
