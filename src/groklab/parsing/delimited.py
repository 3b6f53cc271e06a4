"""Finds the table in delimited text, as people and spreadsheets save it."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

SAMPLE_LINES = 200

Line = tuple[int, list[str]]


def split_lines(text: str, separator: str) -> Iterator[Line]:
    """Each line that holds anything, by its number, without empty cells at its end."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells and not (reader.line_num == 1 and cells[0].startswith("sep=")):
            yield reader.line_num, cells


class Dialect(NamedTuple):
    separator: str
    width: int  # that of most lines


def find_dialect(text: str) -> Dialect:
    def fit(separator: str) -> tuple[int, int, int]:
        lines = islice(split_lines(text, separator), SAMPLE_LINES)
        widths = Counter(len(cells) for _, cells in lines if len(cells) > 1)
        return widths.total(), *max(((n, width) for width, n in widths.items()), default=(0, 0))

    fits = {separator: fit(separator) for separator in ("\t", ";", "|", ",")}
    # The comma loses a near tie: beside another separator, it is a decimal comma or in a title.
    most = max(lines for lines, _, _ in fits.values())
    separator = next(s for s, (lines, _, _) in fits.items() if lines >= 0.6 * most)
    if not most:  # as numpy.savetxt writes it
        return Dialect(" ", fit(" ")[2])
    return Dialect(separator, fits[separator][2])
