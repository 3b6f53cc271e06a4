import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import groklab
from groklab.config.keys import KEYS, MEASURE_KEYS
from groklab.networks.registry import MEASURES
from groklab.runs.run import RUN_FIELDS
from groklab.studies.hypotheses.quantities import MEASURED
from tests.helpers import ROOT, cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SWITCHES = {key for key in KEYS if key.startswith(("intervention.", "measure."))}


def blocks(page, *languages):
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    return [(language, code) for language, code in found if language in languages]


def test_the_first_study_works_as_written():
    for language, code in blocks(ROOT / "docs/first-study.md", "sh", "toml"):
        if language == "toml":
            Path("more-data/study.toml").write_text(code)
            continue
        for line in code.splitlines():
            assert cli(*shlex.split(line)[1:]).code == 0, line
    verdicts = [h["verdict"] for h in groklab.Study("more-data").report()["hypotheses"]]
    assert verdicts == ["holds", "fails"]


@pytest.fixture
def checkout():
    for folder in ("examples", "studies"):
        Path(folder).symlink_to(ROOT / folder)


def shrunk(words):
    """A training command with a few steps, unless it sets its own budget."""
    trains = words[0] in ("train", "sweep") and not any("train.steps" in word for word in words)
    return [*words, "train.steps=5"] if trains else words


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "sh") and page.stem != "first-study"],
    ids=lambda page: page.name,
)
def test_commands_run(page):
    lines = [line for _, code in blocks(page, "sh") for line in code.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("groklab")
    ]
    assert commands
    for words in commands:
        result = cli(*shrunk(words))
        assert result.code == 0, (words, result.err)


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
@pytest.mark.slow
def test_python_examples_run(page):
    script = "\n".join(code for _, code in blocks(page, "python"))
    if "import torch" in script:
        pytest.importorskip("torch")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "crashed" in done.stderr) == (0, False), done.stderr


def test_the_pytorch_example_fills_its_study():
    pytest.importorskip("torch")
    subprocess.run([sys.executable, ROOT / "examples/pytorch_recorder.py", "50"], check=True)
    study = groklab.Study("dropout-study")
    assert (len(study.store.runs()), study.pending(), study.verify().ok) == (6, [], True)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("config", KEYS.keys() - SWITCHES),
        ("interventions", SWITCHES - set(MEASURE_KEYS)),
        ("inside", [*MEASURE_KEYS, *MEASURES]),
        ("formats", RUN_FIELDS),
        ("studies", MEASURED),
    ],
)
def test_reference_pages_are_complete(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
