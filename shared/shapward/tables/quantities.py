"""Detection and parsing of text columns that contain numbers with a unit, such as "3 mg"."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from shapward.errors import TableError, format_names
from shapward.tables.number_formats import (
    MISSING_TOKENS,
    DecimalMark,
    detect_decimal_mark,
    is_numeral,
    match_number_formats,
    normalize_text,
    to_decimal_point,
)

_QUANTITY_PATTERN = re.compile(
    r"(?P<currency>[$€£¥]?) ?(?P<numeral>[+-]?[0-9.,](?:[0-9.,'’]| (?=\d{3}))*(?:e[+-]?\d+)?) ?"
    r"(?P<unit>(?:/?[^\W\d_]|[%‰°×$€£¥]).*)?"
)
_KNOWN_UNIT_PATTERN = re.compile(
    r"(?:[kdcmμunpf]?(?:g|l|m|mol|eq|iu|u|s|pa|gy|hz|cal)|mcg|cc|mmhg|cmh2o|bpm|lb|oz|in|inch|inche|ft|unit|"
    r"sec|second|min|minute|h|hr|hour|d|day|wk|week|mo|month|y|yr|year|°[cf]?|[%‰$€£¥])s?[23²³]?(?:/.+)?"
)
_MAX_CATEGORY_QUANTITIES = 5
"""Up to this many quantities among other text, as in "placebo", "10 mg" and "20 mg", are categories."""


_ANNOTATION_CHARACTERS = "()<>≤≥=~-−* "


class QuantityFormat(BaseModel):
    """The unit and the decimal mark of a column of quantities."""

    model_config = ConfigDict(frozen=True)

    unit: str
    decimal_mark: DecimalMark | None = None


class _Quantity(NamedTuple):
    numeral: str
    unit: str


def detect_quantity_format(column: pd.Series) -> QuantityFormat | None:
    """Return the format of the text `column` if it contains quantities, or None if it contains categories.

    Raise `TableError` for several units, unless `column` has a categorical dtype.
    """
    texts = [text for text in map(_normalize_cell, column.dropna().unique()) if text]
    quantities = [quantity for quantity in map(_split_quantity, texts) if quantity]
    # Zero is the same in every unit.
    units = sorted({quantity.unit for quantity in quantities if quantity.unit or quantity.numeral != "0"})
    known_unit_count = sum(is_known_unit(quantity.unit) for quantity in quantities)
    is_uniform = len(units) == 1 and len(quantities) == len(texts)
    has_many_quantities = len(quantities) > _MAX_CATEGORY_QUANTITIES
    if not any(units) or len(quantities) < 2 or 2 * len(quantities) <= len(texts):
        return None
    if not is_uniform and (
        isinstance(column.dtype, pd.CategoricalDtype)
        or (len(quantities) < len(texts) and not has_many_quantities)
        # Codes such as "1st" and "3b" have several suffixes, most of which are not units.
        or (2 * known_unit_count < len(quantities) and not (len(units) == 1 and has_many_quantities))
    ):
        return None
    if len(units) > 1:
        raise TableError(
            f"Column {str(column.name)!r} mixes the units {format_names(unit or 'none' for unit in units)}. "
            "Convert its values to one unit, or add it to `exclude`."
        )
    numerals = pa.chunked_array([[quantity.numeral for quantity in quantities]])
    return QuantityFormat(unit=units[0], decimal_mark=detect_decimal_mark(numerals))


def is_known_unit(text: str) -> bool:
    return bool(_KNOWN_UNIT_PATTERN.fullmatch(text.casefold()))


def reject_annotated_numbers(column: pd.Series) -> None:
    """Raise `TableError` if the text `column` holds measurements such as "(1.64)", "1.64-" or "<0.1".

    They are not parsed, because the notation has several meanings, and they are not categories.
    """
    texts = [text for text in map(_normalize_cell, column.dropna().unique()) if text]
    numerals = [text for text in texts if is_numeral(text.strip(_ANNOTATION_CHARACTERS))]
    annotated_numerals = [text for text in numerals if not is_numeral(text) or "," in text]
    has_plain_decimal = any("." in text and is_numeral(text) for text in numerals)
    if (
        annotated_numerals
        and 2 * len(numerals) > len(texts)
        and (len(numerals) > _MAX_CATEGORY_QUANTITIES or has_plain_decimal)
        and not isinstance(column.dtype, pd.CategoricalDtype)
    ):
        row_index = next(i for i, cell in enumerate(column) if _normalize_cell(cell) == annotated_numerals[0])
        raise TableError(
            f"Column {str(column.name)!r} holds numbers, but {annotated_numerals[0][:80]!r} in row "
            f"{row_index + 1} is ambiguous. Write each as a plain number, such as -1234.5, or add the column "
            "to `exclude`."
        )


def parse_quantities(column: pd.Series, quantity_format: QuantityFormat) -> pd.Series:
    """Return `column` as float64. Each value must be a plain number or have the unit of `quantity_format`."""
    if column.dtype.kind in "biuf":
        return column
    codes, unique_values = pd.factorize(column)
    numerals: list[str | None] = []
    for text in map(_normalize_cell, unique_values):
        quantity = _split_quantity(text)
        if text and (quantity is None or quantity.unit not in ("", quantity_format.unit)):
            raise TableError(
                f"Column {str(column.name)!r} must contain numbers in {quantity_format.unit!r}, got "
                f"{text[:80]!r}. Convert the value, or declare it in missing_codes."
            )
        numerals.append(quantity.numeral if quantity else None)
    numeral_array = pa.array(numerals, pa.string())
    decimal_mark = detect_decimal_mark(pa.chunked_array([numeral_array])) or quantity_format.decimal_mark
    is_valid = match_number_formats(numeral_array)[decimal_mark == ","].to_pylist()
    for numeral, has_valid_format in zip(numerals, is_valid, strict=True):
        if numeral and (not has_valid_format or (decimal_mark is None and "," in numeral)):
            raise TableError(
                f"Column {str(column.name)!r} has {numeral!r}, whose decimal mark is ambiguous. Write its "
                "numbers with a decimal point and no thousands separator."
            )
    numbers = to_decimal_point(numeral_array, decimal_mark or ".").cast(pa.float64())
    return pd.Series(
        np.append(numbers.to_numpy(zero_copy_only=False), np.nan)[codes], column.index, name=column.name
    )


def _normalize_cell(value: object) -> str:
    """Return `value` as case-folded text, or "" if it is a missing-value token."""
    text = " ".join(normalize_text(str(value)).split())
    return "" if text in MISSING_TOKENS else text.casefold().replace("−", "-")


def _split_quantity(text: str) -> _Quantity | None:
    match = _QUANTITY_PATTERN.fullmatch(text)
    if match is None or not is_numeral(match["numeral"]):
        return None
    unit = (match["currency"] + (match["unit"] or "")).replace(" ", "").removesuffix(".")
    # Treat a plural ("days") as its singular, but keep "ms".
    return _Quantity(match["numeral"], unit.removesuffix("s") if len(unit) > 2 else unit)
