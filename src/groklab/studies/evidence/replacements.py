"""What a study must disclose when its runs are not the first that were recorded."""

from groklab.runs.run import SHORT_ID
from groklab.studies.documents import Document
from groklab.studies.evidence.ledger import Ledger
from groklab.studies.protocol.schema import Protocol

MAX_NAMED_RUNS = 5


def replacements(ledger: Ledger, protocol: Protocol) -> list[Document]:
    """Each has a `text`, and is `explained` once an amendment is dated that day or later."""
    events = []
    if ledger.restarted:
        text = "The ledger was deleted and begun again, so earlier runs may have been replaced"
        events.append((text, ledger.restarted))
    if ledger.replaced:
        ids = list(dict.fromkeys(entry["run"][:SHORT_ID] for entry in ledger.replaced))
        named = ", ".join(ids[:MAX_NAMED_RUNS] + ["…"] * (len(ids) > MAX_NAMED_RUNS))
        text = f"{len(ids)} run(s) were replaced by runs with other traces: {named}"
        events.append((text, ledger.replaced[-1]["time"]))
    latest = max((amendment.date.isoformat() for amendment in protocol.amendments), default="")
    return [{"text": f"{text} ({at[:10]}).", "explained": latest >= at[:10]} for text, at in events]
