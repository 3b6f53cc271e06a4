"""Runs a file that the user named with --plugin. No other file of theirs is ever run."""

import sys
from contextlib import redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from groklab.errors import InputError
from groklab.plugins.calling import blamed_on, time_limit


def load_plugin(path: Path) -> None:
    """As `import` would from beside it, so that its functions hash as they do in a script."""
    spec = spec_from_file_location(path.stem, path.absolute())
    if not (path.is_file() and spec and spec.loader):
        raise InputError(f"--plugin {path} must be a Python file that exists.")
    loaded = getattr(sys.modules.get(path.stem), "__file__", None)
    if loaded and Path(loaded).resolve() == path.resolve():
        return
    if path.stem in sys.modules:
        raise InputError(f"--plugin {path} has the name of a module that is in use. Rename it.")
    sys.modules[path.stem] = module = module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))
    with time_limit(str(path)), blamed_on(str(path)), redirect_stdout(sys.stderr):
        spec.loader.exec_module(module)
