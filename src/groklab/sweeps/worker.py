"""Processes that train slices of runs, on one core or on a GPU.

Training never happens in the caller's process. Its JAX settings and thread count then cannot
change a trace, and a script needs no `__main__` guard. A worker writes no files, and exits when
its pipe closes, so killing either side damages nothing and leaves nothing behind.
"""

import contextlib
import gc
import os
import pickle
import platform
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import Literal

from platformdirs import user_cache_path

from groklab.config.schema import Config
from groklab.errors import InputError
from groklab.runs.checkpoint import Checkpoint

Device = Literal["cpu", "gpu"]
Started = tuple[Config, Checkpoint | None]

ONE_CORE = {
    "JAX_PLATFORMS": "cpu",
    "JAX_CPU_ENABLE_ASYNC_DISPATCH": "false",
    "PJRT_NPROC": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false",
}
GPU = {
    "JAX_PLATFORMS": "cuda",
    "GROKLAB_KERNEL": "none",
    # True float32. By default, products on a GPU keep 10 bits of each factor.
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "NVIDIA_TF32_OVERRIDE": "0",
}
ENVIRONMENTS = {"cpu": ONE_CORE, "gpu": GPU}
IDLE_SECONDS = 120  # then it exits, since on a cluster nothing else would free its memory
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


def check_device(device: Device) -> None:
    probe = [sys.executable, "-P", "-c", "import jax; jax.devices()"]
    env = os.environ | ENVIRONMENTS[device]
    if device != "cpu" and subprocess.run(probe, env=env, capture_output=True).returncode:
        raise InputError(
            f"device=gpu, but JAX finds no CUDA GPU on {platform.node()}. On a machine that has "
            "one, install groklab with its cuda extra."
        )


def request_for(runs: Sequence[Started], seconds: float, threads: int) -> bytes:
    """Only the worker unpickles it, so a plug-in that fails to load kills no other process."""
    try:
        return pickle.dumps((runs, seconds, threads))
    except (pickle.PicklingError, TypeError) as error:
        raise TrainingError(f"A plug-in cannot be sent to a worker: {error}") from error


class Workers:
    """Workers, started as they are needed. Any number of threads may call `advance` at once."""

    def __init__(self, device: Device) -> None:
        self._environment = _program_cache() | os.environ | ENVIRONMENTS[device]
        self._idle: list[subprocess.Popen[bytes]] = []
        self._all: list[subprocess.Popen[bytes]] = []
        self._closed, self._lock = False, threading.Lock()

    def advance(self, request: bytes) -> list[Checkpoint]:
        """A checkpoint for each run, or for the first few if no more fit in memory."""
        worker = self._hire()
        assert worker.stdin
        assert worker.stdout
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            reply: list[Checkpoint] | str = pickle.load(worker.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            raise WorkerDiedError(f"The worker died with exit code {_dismiss(worker)}.") from None
        self._idle.append(worker)
        if isinstance(reply, str):
            raise TrainingError(reply)
        return reply

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in self._all:
            _dismiss(worker)

    def _hire(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._closed:
                raise WorkerDiedError("The sweep has ended.")
            while self._idle:
                if (worker := self._idle.pop()).poll() is None:
                    return worker
            worker = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()", *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
                start_new_session=True,  # Ctrl-C is for the parent, which saves checkpoints first
            )
            self._all.append(worker)
            return worker


def _dismiss(worker: subprocess.Popen[bytes]) -> int:
    worker.kill()
    with contextlib.suppress(BrokenPipeError), worker:  # closes the pipes
        pass
    return worker.wait()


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
    gc.disable()  # importing JAX makes many objects and no garbage
    from groklab.engine.batch import advance_together
    from groklab.engine.kernels import use_threads

    gc.freeze()
    gc.enable()

    while True:
        reply: list[Checkpoint] | str
        try:
            runs, seconds, threads = pickle.loads(requests.get(timeout=IDLE_SECONDS))
            use_threads(threads)
            reply = advance_together(runs, seconds)
        except Empty:
            os._exit(0)
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()
