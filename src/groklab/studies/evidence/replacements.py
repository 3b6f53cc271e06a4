"""What a study must disclose when its runs are not the first that were recorded."""

from datetime import date, timedelta

from groklab.runs.run import SHORT_ID
from groklab.studies.documents import Document
from groklab.studies.evidence.ledger import Ledger
from groklab.studies.protocol.schema import Protocol

MAX_NAMED_RUNS = 5


def replacements(ledger: Ledger, protocol: Protocol) -> list[Document]:
    """Each has a `text`, and is `explained` once an amendment is dated from that day to today."""
    events = []
    if ledger.restarted:
        text = "The ledger was deleted and begun again, so earlier runs may have been replaced"
        events.append((text, ledger.restarted))
    locked = {config.id for config in protocol.confirmatory_configs()} if ledger.replaced else ()
    if replaced := [entry for entry in ledger.replaced if entry["run"] in locked]:
        ids = list(dict.fromkeys(entry["run"][:SHORT_ID] for entry in replaced))
        named = ", ".join(ids[:MAX_NAMED_RUNS] + ["…"] * (len(ids) > MAX_NAMED_RUNS))
        text = f"{len(ids)} run(s) were replaced by runs with other traces: {named}"
        events.append((text, replaced[-1]["time"]))
    tomorrow = date.today() + timedelta(days=1)  # it is today in some time zone
    dates = [amendment.date for amendment in protocol.amendments if amendment.date <= tomorrow]
    latest = max(dates, default=date.min).isoformat()
    return [{"text": f"{text} ({at[:10]}).", "explained": latest >= at[:10]} for text, at in events]
