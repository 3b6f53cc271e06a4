"""Turns a column into numbers, however they were spelled."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from groklab.errors import InputError

Floats = NDArray[np.float64]

GAPS = ("", "nan", "-nan", "na", "n/a", "#n/a", "none", "null", "-", "--")
_THOUSANDS = r"\d{1,3}([,.' \x{a0}\x{202f}]\d{3})+"
_NUMBER = r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)"


def as_text(column: pd.Series) -> pd.Series:
    text: pd.Series = column.astype(pd.ArrowDtype(pa.string()))
    return text


def _text_of(column: pd.Series) -> pd.Series:
    if column.dtype == object:  # JSON may mix numbers and text
        column = column.map(str, na_action="ignore")
    return as_text(column).fillna("").str.strip()


def has_values(column: pd.Series) -> NDArray[np.bool_]:
    if pd.api.types.is_numeric_dtype(column):
        return column.notna().to_numpy(bool)
    return ~_text_of(column).str.lower().isin(GAPS).to_numpy(bool)


def has_percent_sign(column: pd.Series) -> NDArray[np.bool_]:
    if pd.api.types.is_numeric_dtype(column):
        return np.zeros(len(column), bool)
    return _text_of(column).str.endswith("%").to_numpy(bool)


def to_numbers(column: pd.Series, *, counts: bool = False) -> Floats:
    """Gaps become NaN. With `counts`, 1,000 and 1.000 are a thousand, and otherwise one."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan, copy=True)
    text = _text_of(column).str.lower()
    text = text.mask(text.isin(GAPS))
    with suppress(pa.ArrowInvalid):  # most logs hold plain numbers, and some hold millions
        plain = text.astype(pd.ArrowDtype(pa.int64() if counts else pa.float64()))
        return plain.to_numpy(float, na_value=np.nan, copy=True)
    text = text.str.replace(r"^tensor\(([^,)]+).*\)$", r"\1", regex=True).str.rstrip("% \xa0")
    # 0.000 and 1000.000 show a number format, and 1.000 beside 500 is a thousand.
    if counts and not text.str.fullmatch(r"(0|\d{4,})[,.]\d+|\d+[,.](\d\d?|\d{4,})").any():
        grouped = text.str.fullmatch(_THOUSANDS).fillna(False)
        _refuse_if_either(text)
        text = text.mask(grouped, text.str.replace(r"\D", "", regex=True))
    text = text.str.replace(",", ".").str.replace("−", "-")
    wrong = ~text.str.fullmatch(_NUMBER).fillna(True).to_numpy(bool)
    if wrong.any():
        raise InputError(f"the column {column.name!r} has {column[wrong].iloc[0]!r}, not a number")
    return text.astype(pd.ArrowDtype(pa.float64())).to_numpy(float, na_value=np.nan, copy=True)


def _refuse_if_either(text: pd.Series) -> None:
    present = text.dropna()
    if len(present) and present.str.fullmatch(r"\d{1,3}[,.]000").all():
        raise InputError(
            f"{present.iloc[0]} in the column {text.name!r} could be a decimal or thousands. "
            "Write whole numbers"
        )
