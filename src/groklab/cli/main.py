"""The entry point: turns failures into one message and an exit code."""

import gc
import io
import signal
import sys

from groklab.errors import GroklabError, InputError

INTERRUPTED = 130


def _run() -> None:
    from groklab.cli.commands import app  # here, so that Ctrl-C while it loads is handled

    app(prog_name="groklab")


def main() -> None:
    # A batch scheduler ends a job with SIGTERM. Treat it as Ctrl-C, which saves checkpoints.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(100_000)  # a listing makes many objects and no cycles
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8")  # Windows gives a pipe a code page such as cp1252
    try:
        return _run()
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except GroklabError as error:
        message, code = str(error), 2 if isinstance(error, InputError) else 1
    except OSError as error:
        message, code = f"{error.filename or 'groklab'}: {error.strerror or error}.", 1
    except MemoryError:
        message, code = "Out of memory. Finished runs are stored. Try fewer --jobs or rows.", 1
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(code)
