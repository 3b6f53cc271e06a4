"""The fits and scores that come with groklab. Scripts in tools/ write them."""

import json
from functools import cache
from pathlib import Path
from typing import Any

LAWS_PATH = Path(__file__).with_name("shipped.json")
FIELD_PATH = Path(__file__).with_name("field.json")


@cache
def shipped() -> dict[str, Any]:
    """The laws, as clock-3 froze them."""
    return json.loads(LAWS_PATH.read_bytes())  # type: ignore[no-any-return]


@cache
def shipped_field() -> dict[str, Any]:
    """The default predictor, and the forecaster."""
    return json.loads(FIELD_PATH.read_bytes())  # type: ignore[no-any-return]
