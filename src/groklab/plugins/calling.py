"""Calls a user's code, so that a failure or a hang becomes one message that says where."""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from groklab.errors import GroklabError, InputError
from groklab.plugins.fingerprint import is_library

PATIENCE_SECONDS = 120.0
TORCH_HINT = "PyTorch is not installed. Install it with: pip install 'groklab[torch]'"


class PluginError(InputError):
    """A user's code failed. The message names it."""


class _Hung(BaseException):
    """Not an Exception, which the code that hangs might catch."""


def patience() -> float:
    """How long a user's code may take over one thing, such as building a model or one step."""
    given = os.environ.get("GROKLAB_PLUGIN_TIMEOUT", PATIENCE_SECONDS)
    try:
        if 0 < float(given) <= 1e6:
            return float(given)
    except ValueError:
        pass
    raise InputError(f"GROKLAB_PLUGIN_TIMEOUT={given} must be seconds, above 0 and up to 1e6.")


def hang_message(name: str) -> str:
    return (
        f"{name} gave no answer in {patience():g} s, and was stopped. "
        "If it is only slow, set GROKLAB_PLUGIN_TIMEOUT to more seconds."
    )


def described(error: BaseException) -> str:
    """The error, with the last line of the user's code that it passed through."""
    if isinstance(error, GroklabError):
        return str(error)
    if isinstance(error, ModuleNotFoundError) and error.name == "torch":
        return TORCH_HINT
    own = [
        f" ({Path(frame.f_code.co_filename).name}, line {line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_library(frame.f_globals.get("__name__", ""))
        and not frame.f_code.co_filename.startswith("<string>")
    ]
    first_paragraph = " ".join(str(error).split("\n\n")[0].split())
    return f"{type(error).__name__}: {first_paragraph}{own[-1] if own else ''}"


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"{name}: {described(error).rstrip('.')}.") from error


@contextmanager
def time_limit(name: str) -> Iterator[None]:
    """For code that runs in the caller's process. Only a Unix main thread can be interrupted."""
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> NoReturn:
        raise _Hung

    seconds = patience()
    handler = signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _Hung:
        raise PluginError(hang_message(name)) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
