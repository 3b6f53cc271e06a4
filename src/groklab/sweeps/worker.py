"""A process that trains slices of runs on one core.

Training never happens in the caller's process. Its JAX settings and thread count then cannot
change a trace, and a script needs no `__main__` guard. A worker writes no files, and exits when
its pipe closes, so killing either side damages nothing and leaves nothing behind.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from platformdirs import user_cache_path

from groklab.config.schema import Config
from groklab.runs.checkpoint import Checkpoint

ONE_CORE = {
    "JAX_PLATFORMS": "cpu",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",
    "PJRT_NPROC": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}
CACHE_BYTES = 2**28


def _program_cache() -> dict[str, str]:
    """JAX keeps compiled programs on disk, and drops the least recently used."""
    return {
        "JAX_COMPILATION_CACHE_DIR": str(user_cache_path("groklab") / "programs"),
        "JAX_COMPILATION_CACHE_MAX_SIZE": str(CACHE_BYTES),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


class TrainingError(Exception):
    """Training raised, and the worker lives on."""


class WorkerDiedError(Exception):
    """The process is gone: it was killed, or ran out of memory."""


class Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()", *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_program_cache() | os.environ | ONE_CORE,
            start_new_session=True,  # Ctrl-C is for the parent, which saves checkpoints first
        )
        self._waiter = ThreadPoolExecutor(max_workers=1)

    def advance(
        self, config: Config, start: Checkpoint | None, seconds: float
    ) -> Future[Checkpoint]:
        return self._waiter.submit(self._exchange, (config, start, seconds))

    def close(self) -> None:
        self._process.kill()
        self._waiter.shutdown()
        with contextlib.suppress(BrokenPipeError), self._process:  # closes the pipes and reaps it
            pass

    def _exchange(self, request: tuple[Any, ...]) -> Checkpoint:
        assert self._process.stdin
        assert self._process.stdout
        try:
            # Pickled twice, so that a plug-in that fails to load is an error and not a dead worker.
            pickled = pickle.dumps(request)
        except (pickle.PicklingError, TypeError) as error:
            raise TrainingError(f"A plug-in cannot be sent to a worker: {error}") from error
        try:
            pickle.dump(pickled, self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerDiedError(
                f"The worker died with exit code {self._process.wait()}."
            ) from None
        if isinstance(reply, Checkpoint):
            return reply
        raise TrainingError(reply)


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a stray print must not enter the pipe
    sys.path += sys.argv[1:]  # a plug-in may import its author's other files
    # A cache that is damaged, full or read-only costs a compilation and nothing else.
    warnings.filterwarnings("ignore", "Error .* persistent compilation cache")
    requests: SimpleQueue[bytes] = SimpleQueue()

    def read_until_closed() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=read_until_closed, daemon=True).start()
    from groklab.engine.loop import advance

    while True:
        reply: Checkpoint | str
        try:
            reply = advance(*pickle.loads(requests.get()))
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()
