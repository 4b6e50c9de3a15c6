"""Number formats, missing-value tokens and text normalization."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

DecimalMark = Literal[".", ","]

UNAMBIGUOUS_MISSING_TOKENS = frozenset({"NaN", "nan", "NAN", "#N/A", "#NV", "<NA>", "NaT", "\\N"})
"""Tokens that only software writes, and that always denote a missing value."""
CATEGORY_LIKE_TOKENS = frozenset({"None", "none", "NONE", "-", "–", "—", "--"})
"""Tokens that are missing in a numeric column, but categories in a text column (such as "no symptoms")."""
MISSING_TOKENS = (
    UNAMBIGUOUS_MISSING_TOKENS
    | CATEGORY_LIKE_TOKENS
    | {
        convert_case(token)
        for token in ("na", "n/a", "n.a.", "null", "missing")
        for convert_case in (str, str.upper, str.title)
    }
    | {".", "?"}
)


def _build_number_pattern(decimal_mark: str, thousands_separator: str) -> str:
    integer_pattern = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{thousands_separator} '’]\d{{3}})+)"
    mantissa_pattern = rf"{integer_pattern}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+"
    return rf"^[+-]?(?:(?:{mantissa_pattern})(?:[eE][+-]?\d+)?|(?i:inf|infinity))$"


_NUMBER_PATTERN_BY_MARK: dict[DecimalMark, str] = {
    ".": _build_number_pattern(".", ","),
    ",": _build_number_pattern(",", "."),
}
_DECIMAL_POINT_PATTERN, _DECIMAL_COMMA_PATTERN = (
    re.compile(_NUMBER_PATTERN_BY_MARK["."]),
    re.compile(_NUMBER_PATTERN_BY_MARK[","]),
)
_AMBIGUOUS_POINT_PATTERN = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")

_INVISIBLE_CHARACTER_MAP = {0: None, 0x200B: None, 0xFEFF: None, 0xA0: " ", 0x202F: " "}
_ASCII_NUMERAL_MAP = {0x2212: "-", 0x2013: "-", 0x2009: " "} | {
    0xFEE0 + ord(character): character for character in "0123456789.,+-"
}


def normalize_text(text: str) -> str:
    """Return `text` in NFC, without zero-width characters, no-break spaces or surrounding whitespace."""
    is_ascii = text.isascii() and "\0" not in text
    return (
        text if is_ascii else unicodedata.normalize("NFC", text.translate(_INVISIBLE_CHARACTER_MAP))
    ).strip()


def normalize_text_array(cells: pa.Array) -> pa.Array:
    """Apply `normalize_text` to `cells`, and replace empty strings with null."""
    cells = _map_matching_values(pc.ascii_trim_whitespace(cells), r"[^\x01-\x7f]", normalize_text)
    return mask_values(cells, pc.equal(cells, ""))


def normalize_digits(cells: pa.Array) -> pa.Array:
    """Replace typographic minus signs, thin spaces and full-width digits in `cells` with ASCII."""
    characters = "".join(map(chr, _ASCII_NUMERAL_MAP))
    return _map_matching_values(cells, f"[{characters}]", lambda text: text.translate(_ASCII_NUMERAL_MAP))


def mask_values(values: pa.Array, null_mask: pa.Array) -> pa.Array:
    return pc.if_else(null_mask, pa.scalar(None, values.type), values) if null_mask.true_count else values


def match_tokens(cells: pa.Array, tokens: Iterable[str]) -> pa.Array:
    return pc.is_in(cells, pa.array(list(tokens), pa.string()))


def is_numeral(text: str) -> bool:
    return bool(_DECIMAL_POINT_PATTERN.match(text) or _DECIMAL_COMMA_PATTERN.match(text))


def disambiguate_float_literal(literal: str) -> str:
    """Append a zero to a `literal` such as 1.234, so that its point is never read as digit grouping."""
    return f"{literal}0" if _AMBIGUOUS_POINT_PATTERN.fullmatch(literal) else literal


def match_number_formats(cells: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return two masks of `cells`: valid numbers with a decimal point, and with a decimal comma."""
    return pc.match_substring_regex(cells, _NUMBER_PATTERN_BY_MARK["."]), pc.match_substring_regex(
        cells, _NUMBER_PATTERN_BY_MARK[","]
    )


def detect_decimal_mark(sample: pa.ChunkedArray) -> DecimalMark | None:
    """Infer the decimal mark from the unambiguous numbers in `sample`. Return None if inconclusive."""
    cells = normalize_digits(pc.utf8_trim_whitespace(sample.combine_chunks()))
    point_mask, comma_mask = match_number_formats(cells)
    point_count, comma_count = (
        pc.and_not(point_mask, comma_mask).true_count,
        pc.and_not(comma_mask, point_mask).true_count,
    )
    if point_count > comma_count:
        return "."
    return "," if comma_count and not point_count else None


def to_decimal_point(numerals: pa.Array, decimal_mark: DecimalMark) -> pa.Array:
    """Convert `numerals` from `decimal_mark` to a decimal point, and remove thousands separators."""
    ungrouped_numerals = pc.replace_substring_regex(
        numerals, "[, '’]" if decimal_mark == "." else "[. '’]", ""
    )
    return pc.replace_substring(ungrouped_numerals, ",", ".")


def _map_matching_values(cells: pa.Array, pattern: str, transform: Callable[[str], str]) -> pa.Array:
    """Apply `transform` to the `cells` that match `pattern`, calling it once per distinct value."""
    dictionary_array = cells.dictionary_encode()
    match_mask = pc.match_substring_regex(dictionary_array.dictionary, pattern)
    if not match_mask.true_count:
        return cells
    replacements = pa.array(
        [transform(text) for text in dictionary_array.dictionary.filter(match_mask).to_pylist()], pa.string()
    )
    return pc.replace_with_mask(dictionary_array.dictionary, match_mask, replacements).take(
        dictionary_array.indices
    )
