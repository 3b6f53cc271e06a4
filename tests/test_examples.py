import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, cli


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in ROOT.glob("examples/*/run.py"))
)
def test_an_example_goes_from_a_sweep_to_a_verified_report_in_under_forty_lines(name):
    folder = Path(shutil.copytree(ROOT / "examples" / name, name))
    text = (folder / "run.py").read_text() + (folder / "study.toml").read_text()
    assert sum(bool(line.strip()) for line in text.splitlines()) < 40
    if "import torch" in text:
        pytest.importorskip("torch")
    done = subprocess.run([sys.executable, folder / "run.py"], capture_output=True, text=True)
    assert done.stdout.endswith(("holds True\n", "fails True\n")), done.stderr
    assert cli("study", "verify", folder).code == 0
