"""The worker process: it answers requests until its pipe closes."""

import gc
import os
import pickle
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

from groklab.config.content import Content
from groklab.config.schema import Config
from groklab.engine.backend import Device, NoDeviceError
from groklab.engine.kernels import use_threads
from groklab.engine.loop import Loop, Started
from groklab.plugins.calling import described
from groklab.runs.checkpoint import Checkpoint
from groklab.sweeps.requests import Request, TrainingError, unpacked

IDLE_SECONDS = 120  # then it exits, since on a cluster nothing else would free its memory

_loop = cache(Loop)


def advance(
    runs: Sequence[Started], seconds: float, device: Device, threads: int
) -> list[Checkpoint]:
    use_threads(threads)
    return _loop(device).advance(runs, seconds)


def check(config: Config) -> list[dict[str, Any]]:
    from groklab.engine.checks import run_checks  # imports JAX

    return run_checks(config)


def _answer(request: Request, contents: dict[str, Content]) -> Any:
    """A content that is sent empty is one that the last request brought."""
    for name in contents.keys() - request.contents.keys():
        del contents[name]
    for name, pickled in request.contents.items():
        if pickled:
            contents[name] = Content.stored(name, partial(pickle.loads, pickled))
    try:
        function, arguments = unpacked(request.call, contents)
        return function(*arguments)
    except NoDeviceError as error:
        return error
    except (Exception, SystemExit) as error:
        blamed = request.blamed and f"{request.blamed}: "
        return TrainingError(f"{blamed}{described(error).rstrip('.')}.")


def serve() -> None:
    # The pipes move off the standard streams. A stray print would enter one, and on Windows
    # loading a library blocks while a thread reads the other.
    incoming, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path += sys.argv[1:]  # a plug-in may import its author's other files
    # A cache that is damaged, full or read-only costs a compilation and nothing else.
    warnings.filterwarnings("ignore", "Error .* persistent compilation cache")
    gc.set_threshold(100_000)  # importing JAX or PyTorch makes many objects and no garbage
    requests: SimpleQueue[Request] = SimpleQueue()

    def read_until_closed() -> None:
        try:
            while True:
                requests.put(pickle.load(incoming))
        finally:
            os._exit(0)

    threading.Thread(target=read_until_closed, daemon=True).start()
    contents: dict[str, Content] = {}
    while True:
        try:
            request = requests.get(timeout=IDLE_SECONDS)
        except Empty:
            os._exit(0)
        pickle.dump(_answer(request, contents), replies)
        replies.flush()
