"""Finds the header of a delimited log, among titles and over one line or several."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile, zip_longest

from groklab.errors import InputError
from groklab.logs.names import AXES, parse_name
from groklab.parsing.delimited import Line


def is_number(cell: str) -> bool:
    return cell.strip().lstrip("-.")[:1].isdigit()


def _is_text(line: Line) -> bool:
    return not any(map(is_number, line[1]))


def _metrics(line: Line) -> int:
    return sum(bool(parse_name(cell).metric) for cell in line[1] if not is_number(cell))


def _stacked(upper: list[str], lower: list[str]) -> list[str]:
    """As in a spreadsheet's merged cells, a name spans the blanks to its right."""
    if len(lower) == 1:  # pandas gives the name of the index a line of its own
        return [*lower, *upper[1:]]
    names, spanning = [], ""
    for top, bottom in zip_longest(upper, lower, fillvalue=""):
        spanning = (top or spanning) if bottom else ""
        names.append("/".join(filter(None, [top or spanning, bottom])))
    return names


def _understood(names: list[str]) -> int:
    """How many distinct axes and curves of a known split the names give."""
    parsed = {name for name in map(parse_name, names) if not name.derived}
    return sum(not n.rest if n.metric in AXES else bool(n.metric and n.split) for n in parsed)


def find_header(lines: list[Line]) -> Line:
    """The last line that the names take, and the names. Lines beside them hold splits or units."""
    if not (rows := [line for line in lines if len(line[1]) > 1]):
        raise InputError("it has neither a table nor printed lines such as step=100 test_acc=0.5")
    numeric = (2 * sum(map(is_number, c)) >= max(len(c), 3 - is_number(c[0])) for _, c in rows)
    above = next((place for place, is_row in enumerate(numeric) if is_row), 0)
    number, first = rows[above]
    top = [line for line in rows[: above + 1] if 2 * len(line[1]) > len(first)]
    is_data = first[0] and all(re.fullmatch(r"(?i)[-+\d.,e%: ]*|nan|inf", c) for c in first)
    headers = [n for n in top if _metrics(n) > 1 or (_is_text(n) and len(n[1]) >= len(first))]
    if is_data and not headers:
        is_numbering = first == list(map(str, range(len(first))))  # pandas' names for none
        return number - (not is_numbering), [f"column {n + 1}" for n in range(len(first))]
    named = list(filter(_metrics, top))
    if named == top[-1:] and len(top) > 1:  # metrics are named down the side, or as values
        named = top[-2:-1]
    last, names = main = max(named or top[:1], key=lambda n: (_is_text(n), _metrics(n), len(n[1])))
    place = lines.index(main)
    width = max(len(cells) for _, cells in lines[place:])
    for _, upper in takewhile(_is_text, lines[:place][::-1][:2]):
        if 1 < len(upper) <= width and _understood(_stacked(upper, names)) > _understood(names):
            names = _stacked(upper, names)
    for number, lower in takewhile(_is_text, lines[place + 1 : place + 3]):
        names_the_index = len(lower) == 1 and not names[0]
        if names_the_index or _understood(_stacked(names, lower)) > _understood(names):
            names = _stacked(names, lower)
        else:  # of a line of units, only percent matters
            names = [n + " %" * ("%" in "".join(lower[i : i + 1])) for i, n in enumerate(names)]
        last = number
    return last, names


def distinct_names(names: Iterable[object]) -> Iterator[str]:
    seen = Counter[str]()
    for place, name in enumerate(map(str, names)):
        yield (name := name or f"Unnamed: {place}") + " " * seen[name]
        seen[name] += 1
