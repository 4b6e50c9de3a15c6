"""Interpretation of text columns for training: dates, numbers with a unit, and category spellings."""

import re
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import pandas as pd

from shapward.errors import TableError
from shapward.models.schema.column_matching import normalize_for_matching
from shapward.models.schema.encoding import is_numeric_dtype
from shapward.tables.number_formats import MISSING_TOKENS, normalize_text
from shapward.tables.quantities import (
    QuantityFormat,
    detect_quantity_format,
    parse_quantities,
    reject_annotated_numbers,
)

_DAY, _MONTH, _YEAR = r"(?:0?[1-9]|[12]\d|3[01])", r"(?:0?[1-9]|1[0-2])", r"(?:1[89]|2[0-2])\d\d"
_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|"
    r"oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WORD, _SEPARATOR = r"[^\W\d_]{3,}", r"[-/., ]{0,2}"
_ORDINAL_DAY = rf"{_DAY}(?:st|nd|rd|th|er)?"
_TIME_SUFFIX = r"(?::\d\d(?:[.,]\d+)?)? ?(?:[ap]\.?m\.?)? ?(?:[a-z]{1,4})? ?(?:[+-]\d\d:?(?:\d\d)?)?"
_DATE_FORMATS = (
    rf"{_YEAR}[-/. ] ?{_DAY}[-/. ] ?{_DAY}\.?",
    rf"{_DAY}[-/. ] ?{_DAY}[-/. ] ?(?:{_YEAR}|\d\d)\.?",
    rf"\d\d[-/.]{_MONTH}[-/.]\d\d",
    rf"{_YEAR}(?:0[1-9]|1[0-2])[0-3]\d(?:t\d{{4,6}}z?)?",
    rf"{_YEAR}[-/m]{_MONTH}|{_MONTH}[-/]{_YEAR}|{_YEAR}[- ]?[qw]\d\d?|q[1-4][-/ ]?{_YEAR}",
    rf"{_YEAR} ?[年년] ?{_MONTH} ?[月월](?: ?{_DAY} ?[日일])?",
    # With a day and a four-digit year, the month may be in any language.
    rf"{_ORDINAL_DAY}{_SEPARATOR}(?:de |of )?{_WORD}{_SEPARATOR}(?:de )?{_YEAR}",
    rf"{_WORD}{_SEPARATOR}{_ORDINAL_DAY}[-/., ]{{1,2}}{_YEAR}|{_YEAR}[-/. ]{_WORD}[-/. ]{_DAY}",
    rf"(?:{_ORDINAL_DAY}{_SEPARATOR})?{_MONTH_NAME}{_SEPARATOR}(?:{_YEAR}|'?\d\d)",
    rf"(?:{_ORDINAL_DAY}|{_YEAR}){_SEPARATOR}{_MONTH_NAME}",
    rf"{_MONTH_NAME}{_SEPARATOR}{_ORDINAL_DAY}(?:[-/., ]{{1,2}}\d\d| [\d:]{{8}} (?:[a-z]+ )?{_YEAR})?",
)
_DATE_PATTERN = re.compile(
    rf"(?:{_WORD}\.?,? )?(?:{'|'.join(_DATE_FORMATS)})(?:(?:[t:_]|,? (?:at )?)\d\d?[:.h]\d\d{_TIME_SUFFIX})?"
    # A time of day. A titre such as 1:40 does not match.
    rf"|(?:[02-9]|[01]\d|2[0-3]|1(?=:\d\d(?::| ?[ap]))):[0-5]\d{_TIME_SUFFIX}"
)
_GENOTYPE_PATTERN = re.compile(r"(?:([a-z])\1)+", re.IGNORECASE)
_WORD_SEPARATOR_PATTERN = re.compile(r"(?<=[^\W\d_]{2})(?:[-_ ](?=[^\W\d_]{2})|\.$)")
_DATE_NAME_PATTERN = re.compile(
    r"(?<![a-z])(?:dob|dt|datum|fecha|born|admitted|discharged)(?![a-z])|date(?![a-z])|^date|birthday",
    re.IGNORECASE,
)
_SERIAL_DATE_RANGE = (367, 73_050)
"""The serial numbers of the years 1901 to 2099 in a spreadsheet."""
_RECENT_SERIAL_DATE_RANGE = (32_874, 51_135)
"""The serial numbers of the years 1990 to 2039."""
_MIN_SERIAL_DATE_MEDIAN = 5000


def is_date_column(column: pd.Series) -> bool:
    """Return whether `column` has a temporal type, mostly dates as text, or only integers like 20240131."""
    if is_numeric_dtype(column.dtype):
        values = column.to_numpy(float, na_value=np.nan)
        values = values[~np.isnan(values)]
        if not len(values) or values.min() < 18000101 or values.max() > 22991231 or (values % 1).any():
            return False
        return bool(
            pd.to_datetime(values.astype(int).astype(str), format="%Y%m%d", errors="coerce").notna().all()
        )
    if pd.api.types.infer_dtype(column).startswith(("date", "time", "period", "interval")):
        return True
    texts = [
        normalize_for_matching(value) for value in column.dropna().unique() if value not in MISSING_TOKENS
    ]
    return 2 * sum(bool(_DATE_PATTERN.fullmatch(text)) for text in texts) > len(texts)


def reject_serial_dates(column: pd.Series) -> None:
    """Raise `TableError` if the numbers in `column` may be days since an epoch, as in a spreadsheet."""
    if column.dtype.kind not in "iuf":
        return
    values = column.to_numpy(float, na_value=np.nan)
    has_date_name = _DATE_NAME_PATTERN.search(str(column.name))
    lower, upper = _SERIAL_DATE_RANGE if has_date_name else _RECENT_SERIAL_DATE_RANGE
    if not lower <= np.fmin.reduce(values) < np.fmax.reduce(values) <= upper:
        return
    if np.nanmedian(values) > _MIN_SERIAL_DATE_MEDIAN:
        raise TableError(
            f"Column {str(column.name)!r} may hold dates as spreadsheet serial numbers. If it does, add it "
            "to `exclude`. To use it as a number, list it in `features` with the other features."
        )


def is_nested_column(column: pd.Series) -> bool:
    """Return whether `column` holds unhashable values, such as lists, dicts or arrays."""
    return not isinstance(column.dtype, pd.StringDtype) and not all(map(pd.api.types.is_hashable, column))


def normalize_text_columns(
    table: pd.DataFrame, model_columns: Collection[str], grouping_columns: Collection[str]
) -> tuple[pd.DataFrame, dict[str, QuantityFormat], dict[str, dict[str, str]]]:
    """Return `table` with normalized text, and `TrainingMetadata.quantities` and `.spellings` for it.

    Quantities in `model_columns` become numbers. Each category of the other `model_columns` and of
    `grouping_columns` gets one spelling.
    """
    table, quantity_formats, spellings = table.copy(deep=False), {}, {}
    for name, dtype in table.dtypes.items():
        if dtype.kind != "O" or (name not in model_columns and name not in grouping_columns):
            continue
        if is_date_column(column := table[name]):
            continue
        if name in model_columns:
            reject_annotated_numbers(column)
        if name in model_columns and (quantity_format := detect_quantity_format(column)):
            table[name] = parse_quantities(column, quantity_format).to_numpy()
            quantity_formats[name] = quantity_format
        elif replacements := _find_spelling_replacements(column):
            table[name] = np.array([replacements.get(value, value) for value in column], object)
            spellings[name] = {
                key: category
                for spelling, category in replacements.items()
                if (key := normalize_for_matching(spelling)) != normalize_for_matching(category)
            }
    return table, quantity_formats, {name: variants for name, variants in spellings.items() if variants}


def _find_spelling_replacements(column: pd.Series) -> dict[str, str]:
    """Map the values that differ only in case, whitespace or punctuation to their most frequent spelling."""
    value_counts = column.value_counts()
    texts = [
        text
        for _, text in sorted(
            (-count, value) for value, count in value_counts.items() if count and isinstance(value, str)
        )
    ]
    # Case distinguishes the alleles of genotypes such as "AA", "Aa" and "aa".
    is_case_sensitive = any(
        _GENOTYPE_PATTERN.fullmatch(text) and not (text.isupper() or text.islower()) for text in texts
    )
    spellings_by_key = defaultdict(list)
    for text in texts:
        key = normalize_text(text) if is_case_sensitive else normalize_for_matching(text)
        spellings_by_key[_WORD_SEPARATOR_PATTERN.sub("", key)].append(text)
    return {
        spelling: normalize_text(spellings[0])
        for spellings in spellings_by_key.values()
        if len(spellings) > 1
        for spelling in spellings
    }
