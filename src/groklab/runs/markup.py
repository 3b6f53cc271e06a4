"""Text and tables as Markdown and LaTeX, in which a user's text stays text."""

import re

from groklab.runs.tables import TextTable

_MARKUP = re.compile(r"[\\`*\[\]|$~#]|(?<!\w)_|_(?!\w)|^[-+=](?=[-+= ])")
_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": "$<$", ">": "$>$", "|": "$|$", "±": r"$\pm$", "–": "--", "[": "{[}", "*": "{*}"}
)


def markdown_text(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return _MARKUP.sub(r"\\\g<0>", text)


def markdown_table(table: TextTable) -> str:
    head, *body = (f"| {' | '.join(map(markdown_text, r))} |" for r in (table.header, *table.rows))
    rule = "|---" * len(table.header) + "|"
    return "\n".join([head, rule, *body, "", markdown_text(table.note)]).rstrip()


def latex_table(table: TextTable) -> str:
    """A tabular for the booktabs package. Its note is a comment, to make a caption from."""
    head, *body = (
        " & ".join(" ".join(cell.split()).translate(_LATEX) for cell in row) + r" \\"
        for row in (table.header, *table.rows)
    )
    lines = [f"% {' '.join(table.note.split()).translate(_LATEX)}"] if table.note else []
    lines += [rf"\begin{{tabular}}{{{'r' * len(table.header)}}}", r"\toprule", head, r"\midrule"]
    return "\n".join([*lines, *body, r"\bottomrule", r"\end{tabular}"])
