"""Text in study.toml."""

import re
import unicodedata
from typing import Annotated

from pydantic import AfterValidator, Field


def _unwrapped(text: str) -> str:
    """Paragraphs without their line breaks, so that rewrapping prose changes no lock."""
    paragraphs = re.split(r"\n\s*\n", unicodedata.normalize("NFC", text).strip())
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


Prose = Annotated[str, AfterValidator(_unwrapped)]
Required = Annotated[Prose, Field(min_length=1)]
