"""The fits and scores that come with groklab. tools/ship_theories.py writes them."""

import json
from functools import cache
from pathlib import Path
from typing import Any

Shipment = dict[str, Any]  # a study's name, its fitted theories, their domain and their defaults

LAWS_PATH = Path(__file__).with_name("shipped.json")
FIELD_PATH = Path(__file__).with_name("field.json")
NEWEST_FIRST = (FIELD_PATH, LAWS_PATH)


@cache
def shipped(path: Path = LAWS_PATH) -> Shipment:
    """By default the laws, as clock-3 froze them. FIELD_PATH has what clock-4 froze."""
    return json.loads(path.read_bytes())  # type: ignore[no-any-return]
