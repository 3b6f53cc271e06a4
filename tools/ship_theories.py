"""Copies a study's frozen constants and held-out scores into the package, for `groklab predict`.

Usage: python -m tools.ship_theories studies/clock-3
"""

import json
import sys
from pathlib import Path

from groklab.studies.documents import read_document
from groklab.studies.protocol.folder import Folder
from groklab.theories.answering.shipped import FIELD_PATH, LAWS_PATH, Shipment

UNUSED = ("predictions", "chances", "code_sha256")


def shipped_from(folder: Folder) -> Shipment:
    freeze = read_document(folder.lock_path("freeze"))
    study, results = folder.path.resolve().name, json.loads(folder.results_path.read_bytes())
    scores = {s["theory"]: s for s in results["scores"]}
    tiers = {entry["theory"]: entry["tier"] for entry in freeze["theories"]}
    content = {
        "study": study,
        "freeze": freeze["hash"],
        "defaults": {
            tiers[name]: name for name in (*freeze["forecast"].get("others", ()), freeze["theory"])
        },
        "domain": freeze["corpus"]["domain"],
        "theories": [
            {key: value for key, value in entry.items() if key not in UNUSED}
            | {"held_out": {"study": study, **scores[entry["theory"]]}}
            for entry in freeze["theories"]
        ],
    }
    if "forecaster" not in freeze:
        return content
    return content | {
        # Its rivals were refitted, and the laws that ship must keep their answers.
        "theories": [e for e in content["theories"] if e["theory"] == freeze["theory"]],
        "forecaster": freeze["forecaster"],
        "forecast_scores": {k: {"study": study} | v for k, v in results["forecast_scores"].items()},
    }


def ship(content: Shipment) -> None:
    path = FIELD_PATH if "forecaster" in content else LAWS_PATH
    path.write_text(json.dumps(content, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    ship(shipped_from(Folder(Path(sys.argv[1]))))
