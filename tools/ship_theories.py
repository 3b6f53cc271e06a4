"""Copies a study's frozen constants and held-out scores into the package, for `groklab predict`.

Usage: python -m tools.ship_theories studies/clock-3
"""

import json
import sys
from pathlib import Path
from typing import Any

from groklab.studies.documents import read_document
from groklab.studies.protocol.folder import Folder
from groklab.theories.answering.shipped import LAWS_PATH

UNUSED = ("predictions", "chances", "code_sha256")


def shipped_from(folder: Folder) -> dict[str, Any]:
    freeze = read_document(folder.lock_path("freeze"))
    study = folder.path.resolve().name
    scores = {s["theory"]: s for s in json.loads(folder.results_path.read_bytes())["scores"]}
    tiers = {entry["theory"]: entry["tier"] for entry in freeze["theories"]}
    return {
        "study": study,
        "freeze": freeze["hash"],
        "defaults": {
            tiers[name]: name for name in (*freeze["forecast"]["others"], freeze["theory"])
        },
        "domain": freeze["corpus"]["domain"],
        "theories": [
            {key: value for key, value in entry.items() if key not in UNUSED}
            | {"held_out": {"study": study, **scores[entry["theory"]]}}
            for entry in freeze["theories"]
        ],
    }


if __name__ == "__main__":
    content = shipped_from(Folder(Path(sys.argv[1])))
    LAWS_PATH.write_text(json.dumps(content, separators=(",", ":")) + "\n")
