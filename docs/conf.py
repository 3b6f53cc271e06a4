"""Sphinx's settings. `make docs` builds the site, and any warning fails it."""

import json
from typing import Any

from sphinx.application import Sphinx

project = html_title = "groklab"
extensions = ["myst_parser"]
source_suffix = {".md": "markdown", ".ipynb": "markdown"}
exclude_patterns = ["**.ipynb_checkpoints"]
myst_heading_anchors = 3
smartquotes = False  # or --plugin gets a dash
html_theme = "furo"
html_show_copyright = html_copy_source = False


def _shown(output: dict[str, Any]) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        return f"![The cell's figure](data:image/png;base64,{''.join(data['image/png']).strip()})"
    return f"```text\n{''.join(output.get('text') or data['text/plain']).rstrip()}\n```"


def _notebook_as_markdown(app: Sphinx, name: str, source: list[str]) -> None:
    """With its stored outputs. MyST-NB would do this too, and bring all of Jupyter along."""
    if app.env.doc2path(name).suffix != ".ipynb":
        return
    parts = []
    for cell in json.loads(source[0])["cells"]:
        text = "".join(cell["source"])
        parts.append(f"```python\n{text}\n```" if cell["cell_type"] == "code" else text)
        parts += map(_shown, cell.get("outputs", ()))
    source[0] = "\n\n".join(parts)


def setup(app: Sphinx) -> None:
    app.connect("source-read", _notebook_as_markdown)
