"""A laboratory for grokking. The names in `__all__` are the public API; submodules are private."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from groklab.api.public import *  # noqa: F403
else:
    # Loaded on first use, so that a worker starts without them.
    def __getattr__(name: str) -> object:
        public = import_module("groklab.api.public")
        if name != "__all__" and name not in public.__all__:
            raise AttributeError(f"module 'groklab' has no attribute {name!r}")
        return getattr(public, name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
