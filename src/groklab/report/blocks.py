"""A report is a list of blocks, which renders as HTML and as Markdown. All its text stays text."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from groklab.report.figures import figure_bytes
from groklab.report.text import TextTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Heading(NamedTuple):
    text: str
    level: int = 2


class Paragraph(NamedTuple):
    text: str


class Bullets(NamedTuple):
    items: Sequence[str]


class Finding(NamedTuple):
    name: str
    claim: str
    label: str  # the verdict, or for exploratory work, words that are not one
    facts: dict[str, str]


class Picture(NamedTuple):
    draw: Callable[[], Figure]
    caption: str

    def data_url(self) -> str:
        encoded = base64.b64encode(figure_bytes(self.draw(), "png", dpi=110)).decode()
        return f"data:image/png;base64,{encoded}"


Block = Heading | Paragraph | Bullets | Finding | TextTable | Picture


def to_html(title: str, blocks: Sequence[Block]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("groklab.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    kinds = [(type(block).__name__, block) for block in blocks]
    return environment.get_template("report.html.jinja").render(title=title, blocks=kinds)


_MARKUP = re.compile(r"[\\`*\[\]|$~#]|(?<!\w)_|_(?!\w)|^[-+=](?=[-+= ])")


def _escaped(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", text)


def _markdown_block(block: Block) -> str:
    match block:
        case Heading(text, level):
            return f"{'#' * level} {_escaped(text)}"
        case Paragraph(text):
            return "\n\n".join(map(_escaped, text.split("\n\n")))
        case Bullets(items):
            return "\n".join(f"- {_escaped(item)}" for item in items)
        case Finding(name, claim, label, facts):
            lines = (f"- {key}: {_escaped(value)}" for key, value in facts.items())
            return "\n".join([f"**{_escaped(name)}: {label}.** {_escaped(claim)}\n", *lines])
        case TextTable(header, rows, note):
            head, *body = (f"| {' | '.join(map(_escaped, row))} |" for row in (header, *rows))
            return "\n".join([head, "|---" * len(header) + "|", *body, "", _escaped(note)]).rstrip()
        case _:
            return ""  # figures are in the HTML alone


def to_markdown(title: str, blocks: Sequence[Block]) -> str:
    return "\n\n".join(filter(None, map(_markdown_block, [Heading(title, 1), *blocks]))) + "\n"
