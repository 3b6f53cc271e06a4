"""Runs each plug-in for a moment before any run of it is trained or reused."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future

from groklab.config.schema import Config
from groklab.engine.witness import Observed, has_code, witness_config, witness_of
from groklab.plugins.witness import Witness
from groklab.sweeps.pools import LocalPool
from groklab.sweeps.requests import TrainingError, plugins_of
from groklab.sweeps.worker import WorkerDiedError

log = logging.getLogger(__name__)


def witnesses(configs: Iterable[Config], pool: LocalPool) -> dict[str, Witness | str]:
    """By run id: the witness, or why there is none. `pool` is this machine's cores."""
    asked: dict[Config, Future[Observed]] = {}
    futures, cautions = {}, set[str]()
    for config in filter(has_code, configs):
        if (small := witness_config(config)) not in asked:
            asked[small] = pool.call(witness_of, small)
        futures[config.id] = asked[small]
    for small, future in asked.items():
        if not future.exception() and (caution := future.result().caution):
            cautions.add(f"{plugins_of(small)} {caution}")
    for caution in sorted(cautions):
        log.warning("%s", caution)
    return {id: _outcome(future) for id, future in futures.items()}


def _outcome(future: Future[Observed]) -> Witness | str:
    try:
        return future.result().witness
    except (TrainingError, WorkerDiedError) as error:
        return str(error)
