"""Turns a column into numbers, however they were spelled."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa

from groklab.errors import InputError

TEXT = pd.StringDtype("pyarrow")
GAPS = ("", "nan", "-nan", "na", "n/a", "#n/a", "none", "null", "-", "--")
_THOUSANDS = "\\d{1,3}(?:[,.' \xa0\u202f]\\d{3})+"
_NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|inf|infinity)"


def as_text(column: pd.Series) -> pd.Series:
    return column.astype(TEXT).fillna("").str.strip()


def has_values(column: pd.Series) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        return column.notna().to_numpy(bool)
    return ~as_text(column).str.lower().isin(GAPS).to_numpy(bool)


def _cast(text: pd.Series, kind: pa.DataType) -> np.ndarray:
    return np.array(pa.array(text).cast(kind).to_numpy(zero_copy_only=False), float)


def to_numbers(column: pd.Series, *, counts: bool = False) -> np.ndarray:
    """Gaps become NaN. With `counts`, 1,000 and 1.000 are a thousand, and otherwise one."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan, copy=True)
    text = as_text(column).str.lower().where(has_values(column))
    with suppress(pa.ArrowInvalid):  # most logs hold plain numbers, and some hold millions
        return _cast(text, pa.int64() if counts else pa.float64())
    text = text.str.replace(r"^tensor\(([^,)]+).*\)$", r"\1", regex=True).str.rstrip("% \xa0")
    text = text.str.replace("/ *[0-9]+$", "", regex=True) if counts else text  # as in 30/360
    # 0.000 and 1000.000 show a number format, and 1.000 beside 500 is a thousand.
    if counts and not text.str.fullmatch(r"(?:(?:0|\d{4,})[,.]\d+|\d+[,.](?:\d\d?|\d{4,}))").any():
        if text.str.fullmatch(r"\d{1,3}[,.]000").all():
            either = f"{text.dropna().iloc[0]} in the column {text.name!r}"
            raise InputError(f"{either} could be a decimal or thousands. Write whole numbers")
        grouped = text.str.fullmatch(_THOUSANDS, na=False)
        text = text.mask(grouped, text.str.replace(r"\D", "", regex=True))
    text = text.str.replace(",", ".").str.replace("−", "-")
    if (wrong := ~text.str.fullmatch(_NUMBER, na=True).to_numpy(bool)).any():
        raise InputError(f"the column {column.name!r} has {column[wrong].iloc[0]!r}, not a number")
    return _cast(text, pa.float64())
