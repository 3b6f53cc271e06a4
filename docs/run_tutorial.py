"""Runs the tutorial in Jupyter's kernel and an empty folder, and stores its outputs in it."""

from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
from nbclient import NotebookClient

if __name__ == "__main__":
    path = Path(__file__).with_name("tutorial.ipynb")
    notebook = nbformat.read(path, as_version=4)
    with TemporaryDirectory() as folder:
        client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
        client.execute(cwd=folder)
    nbformat.write(notebook, path)
