"""Tables, data and code, which a config names by their hash."""

from collections.abc import Callable
from typing import Any, Self


class Content(str):
    """The text "sha256:…", which can also produce what it names.

    Configs and stored runs carry these, so no process needs a table of the hashes it has met.
    """

    _value: Any = None
    _read: Callable[[], Any]

    @classmethod
    def of(cls, sha256: str, value: Any) -> Self:
        content = cls(f"sha256:{sha256}")
        content._value = value
        return content

    @classmethod
    def stored(cls, name: str, read: Callable[[], Any]) -> Self:
        """`read` is called when the value is first needed."""
        content = cls(name)
        content._read = read
        return content

    @property
    def sha256(self) -> str:
        return self.removeprefix("sha256:")

    @property
    def value(self) -> Any:
        if self._value is None:
            self._value = self._read()
        return self._value

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A user who pickles a config gets text. Workers are sent the value another way."""
        return str, (f"sha256:{self.sha256}",)

    def __deepcopy__(self, _: object) -> Self:
        return self
