"""Tables in text, saved or printed. Every cell stays text until its column is chosen."""

import csv
import io
import re
from itertools import islice

import numpy as np
import pandas as pd

from groklab.errors import InputError
from groklab.logs.headers import distinct_names, find_header, is_number
from groklab.logs.numbers import GAPS, TEXT
from groklab.parsing.delimited import SAMPLE_LINES, find_dialect, split_lines

SAMPLE_CHARACTERS = 4_000_000
TAIL_LINES = 10
END = "\x03"  # closes each row, since pandas would pad a short one without a word

_HEADER = re.compile(r"(?im)^(?=.*(?:step|epoch|iter))(?=.*(?:acc|loss))(?!.*\b\d)(.*)\n[\W_]*\d")
_SPACED = re.compile(r"\s*[^\s,;|]+( +[^\s,;|]+)+\s*")
_SPACED_NAME = re.compile(r"(?i)\b((?:train|test|e?val|weight)[a-z]*) (?=acc|loss|norm)| (?=\()")
_ENDING = re.compile(r'(?i)(e[+-]\d\d|%)"?\s*$')


def _from_the_table_on(text: str) -> str:
    """Without earlier output, and with tabs between columns that only spaces separate."""
    if header := _HEADER.search(text[:SAMPLE_CHARACTERS]):
        text = "\n".join(text[: header.start()].split("\n")[-3:]) + text[header.start() :]
    text = text.replace("│", "|").replace("┃", "|")
    lines = re.findall(r"(?m)^.*[^\W_].*$", text[:100_000])[:SAMPLE_LINES]
    if 2 * sum(bool(_SPACED.fullmatch(line)) for line in lines) <= len(lines):
        return text
    text = re.sub(r"\A((?:#.*\n)*)#", r"\1", text)  # numpy.savetxt marks its header
    if header := _HEADER.search(text[:100_000]):
        text = text.replace(header[1], _SPACED_NAME.sub(r"\1_", header[1]))
    return "\n".join("\t".join(line.split()) for line in text.split("\n"))


def _without_cut_line(text: str, separator: str, notes: list[str]) -> str:
    *earlier, last = text[-SAMPLE_CHARACTERS:].split("\n")[-1 - TAIL_LINES :]
    cell = last.split(separator)[-1].strip()
    # Without its exponent or its sign, 9.9e-01 or 0.8% would be read in another unit.
    endings = [_ENDING.search(line) for line in earlier if is_number(line.split(separator)[-1])]
    lost_ending = len(endings) > 1 and all(endings) and is_number(cell) and not _ENDING.search(last)
    if last.count('"') % 2 or re.fullmatch(r"(?i)[-\d.]+e[+-]?", cell) or lost_ending:
        notes.append(f"Skipped the last line, which is cut short: {last[:60]!r}.")
        return text.removesuffix(last)
    return text


def _remarks(rows: pd.DataFrame, whole: pd.Series) -> np.ndarray:
    """Lines that are no rows: comments, a header again, other output, and closing summaries."""
    lead = rows[next((n for n in rows if any(rows[n][:SAMPLE_LINES].str.strip())), 0)].str.strip()
    counts = lead.str.match("[-.]*[0-9]").astype(bool)
    odd = rows[~counts].iloc[:, :40]
    numbers = odd.apply(lambda cells: cells.str.match("[ \t]*[-.]*[0-9]")).sum(axis=1)
    worded = ~lead[~counts].str.lower().isin((*GAPS, "inf"))
    is_remark = (numbers == 0) | (lead[~counts].str.startswith("#") & ~whole[~counts])
    if counts.any() and (counts[lead != ""].iloc[0] or counts[lead != ""].mean() > 0.6):
        closing = (odd.index > counts[::-1].idxmax()) & ~lead[~counts].duplicated(keep=False)
        usual = sum(map(is_number, rows[counts].iloc[0, :40]))
        is_remark |= worded & (~whole[~counts] | closing | (2 * numbers <= usual))
    return np.array(is_remark.reindex(rows.index, fill_value=False), bool)


def read_delimited(text: str, notes: list[str]) -> pd.DataFrame:
    sample = (text := _from_the_table_on(text))[:SAMPLE_CHARACTERS]
    csv.field_size_limit(SAMPLE_CHARACTERS)
    separator = find_dialect(sample).separator
    lines = islice(split_lines(sample, separator), SAMPLE_LINES)
    last, header = find_header([line for line in lines if re.search(r"[^\W_]", "".join(line[1]))])
    *above, body = text.split("\n", last)
    width = max(len(header), len(next(csv.reader(above[-1:], delimiter=separator), ())))
    body = _without_cut_line(body, separator, notes) if len(above) == last else ""
    # The first line fixes the width, and `usecols` then lets longer lines through.
    closed = f"{separator * width}\n{body}\n".replace("\n", f"{separator}{END}\n").encode()
    columns = list(range(width + 1))
    rows = pd.read_csv(
        io.BytesIO(closed), sep=separator, header=None, usecols=columns, dtype=TEXT, na_filter=False
    )
    short = rows.iloc[:, : len(header)].eq(END).any(axis=1).astype(bool)
    whole = ~short & rows[width].str.strip().isin((END, ""))
    skipped = _remarks(rows, whole)
    ragged = np.flatnonzero(~whole & ~skipped)
    shown = rows.iloc[ragged[:1] if len(ragged) else np.flatnonzero(skipped)[-99:]].to_numpy()
    texts = [separator.join(row).partition(END)[0].strip(f" {separator}")[:60] for row in shown]
    if len(ragged) and not skipped[ragged[0] + 1 :].all():  # the last row may be cut short
        cells = "fewer" if short[ragged[0]] else "more"
        raise InputError(f"the line {texts[0]!r} has {cells} cells than the header's {width}")
    if texts := [text for text in texts if re.search(r"\w", text)]:
        notes.append(f"Skipped lines that are no rows or are cut short, such as {texts[-1]!r}.")
    names = distinct_names([*header, *[""] * (width - len(header))])
    return rows[whole & ~skipped].drop(columns=width).set_axis(list(names), axis=1)
