"""Runs the examples in the manual, and compares what they print with what it shows."""

import doctest
import logging
import math
import re
import shlex
from contextlib import contextmanager
from io import StringIO
from pathlib import Path

from tests.helpers import cli

NUMBER = r"[-−]?\d(?:[\d,]*\d)?(?:\.\d+)?(?:e[-+]?\d+)?"
# Another CPU rounds differently, which moves a milestone by a few percent and a spread by more.
RELATIVE, ABSOLUTE = 0.2, 0.002
_PART = re.compile(
    rf"(?P<anything>\s*\.\.\.\s*)|(?P<free>(?<=± ){NUMBER}|{NUMBER}(?= s\b))"
    rf"|(?P<number>{NUMBER}(?!\w))|(?P<space>\s+)|(?P<rule>─+)|\w+|."
)
_PATTERNS = {
    "anything": ".*?",
    "free": NUMBER,
    "number": f"({NUMBER})",
    "space": r"\s+",
    "rule": "─+",
}
_FENCE = re.compile(r"(<!-- not run: .*? -->\s*)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def agrees(shown, printed):
    """Words must be equal, and numbers close. Seconds and spreads are free, and ... is any text."""
    parts = list(_PART.finditer(shown.strip()))
    pattern = "".join(_PATTERNS.get(part.lastgroup) or re.escape(part[0]) for part in parts)
    if not (match := re.fullmatch(pattern, printed.strip(), re.DOTALL)):
        return False
    numbers = (part[0] for part in parts if part.lastgroup == "number")
    return all(
        math.isclose(_value(ours), _value(theirs), rel_tol=RELATIVE, abs_tol=ABSOLUTE)
        for ours, theirs in zip(numbers, match.groups(), strict=True)
    )


def _value(number):
    return float(number.replace(",", "").replace("−", "-"))


class _Checker(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return agrees(want, got)


def check_session(text, names):
    """Python's prompt, as in a docstring."""
    test = doctest.DocTestParser().get_doctest(text, names, "the example", None, 0)
    report = []
    doctest.DocTestRunner(_Checker(), verbose=False).run(test, out=report.append, clear_globs=False)
    assert not report, "".join(report)
    names |= test.globs


@contextmanager
def _warnings():
    handler = logging.StreamHandler(StringIO())
    logging.getLogger("groklab").addHandler(handler)
    try:
        yield handler.stream
    finally:
        logging.getLogger("groklab").removeHandler(handler)


def printed_by(command):
    """Its warnings and its stdout, without its progress."""
    program, *words = shlex.split(command, comments=True)
    assert program == "groklab"
    with _warnings() as warnings:
        result = cli(*words)
    assert result.code == 0, (command, result.err)
    return warnings.getvalue(), result.out


def _check_terminal(text):
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
    for command, shown in steps if any(shown.strip() for _, shown in steps) else ():
        warnings, out = printed_by(command)
        assert agrees(shown, out) or agrees(shown, warnings + out), f"$ {command}\n{warnings}{out}"


def _run_briefly(text):
    for line in (line for line in text.splitlines() if line.startswith("groklab")):
        is_long = re.match("groklab (train|sweep)", line) and "train.steps" not in line
        printed_by(line.partition("  #")[0] + " train.steps=5" * bool(is_long))


def examples_of(page):
    found = _FENCE.findall(page.read_text())
    return [(language, text) for reason, language, text in found if not reason]


def check_page(page):
    """In order, as a reader would. docs/development.md says what each kind of block means."""
    names = {"__name__": "__main__"}
    for language, text in examples_of(page):
        if file := re.match(r"# ([\w/-]+\.\w+)\n", text):
            Path(file[1]).write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "pycon":
            check_session(text, names)
        elif language == "console":
            _check_terminal(text)
        elif language == "sh":
            _run_briefly(text)
