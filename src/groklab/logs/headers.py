"""Finds the header of a delimited log, among titles and over one line or several."""

from collections import Counter
from itertools import takewhile, zip_longest

from groklab.errors import InputError
from groklab.logs.names import parse_name
from groklab.parsing.delimited import Line


def is_number(cell: str) -> bool:
    return cell.strip().lstrip("-.")[:1].isdigit()


def _is_text(line: Line) -> bool:
    return not any(map(is_number, line[1]))


def _main_line(lines: list[Line]) -> Line:
    """The line above the numbers that names most. Those before it are titles."""

    def rank(line: Line) -> tuple[bool, int, int]:
        cells = [cell for cell in line[1] if cell and not is_number(cell)]
        return _is_text(line), sum(bool(parse_name(c).metric) for c in cells), len(cells)

    rows = [(number, cells) for number, cells in lines if len(cells) > 1]
    if not rows:
        raise InputError("it has no table with a header and several columns")
    above = next((i for i, (_, c) in enumerate(rows) if 2 * sum(map(is_number, c)) >= len(c)), 0)
    top = [line for line in rows[: above + 1] if 2 * len(line[1]) > len(rows[above][1])]
    named = [line for line in top if any(parse_name(cell).metric for cell in line[1])]
    if named == top[-1:] and len(top) > 1:
        return top[-2]  # metrics are named down the side, or as values
    return max(named or top[:1], key=rank)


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
    """How many distinct axes and accuracies of a known split the names give."""
    parsed = {name for name in map(parse_name, names) if not name.derived}
    axes = sum(name.metric in ("step", "epoch") and not name.rest for name in parsed)
    return axes + sum(name.metric == "acc" and bool(name.split) for name in parsed)


def find_header(lines: list[Line]) -> Line:
    """The names, and the last line that they take. Lines beside them may hold splits or units."""
    last, names = main = _main_line(lines)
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
            units = [*lower, *[""] * len(names)]
            names = [name + " %" * ("%" in unit) for name, unit in zip(names, units, strict=False)]
        last = number
    return last, names


def distinct_names(names: list[str]) -> list[str]:
    seen = Counter[str]()
    distinct = []
    for place, name in enumerate(names):
        name = name or f"Unnamed: {place}"
        distinct.append(name + " " * seen[name])
        seen[name] += 1
    return distinct
