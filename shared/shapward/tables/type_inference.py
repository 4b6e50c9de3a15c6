"""Type inference: convert string cells to numeric, boolean or text columns."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shapward.errors import TableError, format_names
from shapward.tables import number_formats
from shapward.tables.header_detection import find_data_rows
from shapward.tables.id_columns import is_id_header, is_subject_id_header
from shapward.tables.missing_codes import MissingCodeSpec
from shapward.tables.number_formats import DecimalMark, mask_values, match_tokens
from shapward.tables.table import Column, RawTable, Table, is_text

_SAMPLE_CELL_COUNT = 20_000
_TRIAL_CAST_THRESHOLD = 500
_FLOAT_CAST_OPTIONS = pc.CastOptions(pa.float64())
_LOSSLESS_ID_PATTERN = r"^(-?(0|[1-9]\d*)(\.0+)?|(?i:true|false))$"
"""Matches ids that convert losslessly to integer or boolean. A column named `patient` may be a flag."""
_ACCOUNTING_NEGATIVE_PATTERN = r"^(\([\d.,]+\)|[\d.,]+-)$"
"""Matches (1.5) and 1.5-. They are not parsed, but never make a numeric column categorical."""
_MAX_EXACT_INTEGER = 2**53
"""float64 represents every integer up to this value exactly."""


def infer_table(raw_table: RawTable, id_names: Collection[str], code_spec: MissingCodeSpec) -> Table:
    """Infer each column's type from all of its cells. Empties `raw_table` to release memory."""
    data_mask, notes = find_data_rows(raw_table)
    if not data_mask.any():
        return Table([])
    row_filter = None if data_mask.all() else pa.array(data_mask)
    sample_row_count = max(_SAMPLE_CELL_COUNT // len(raw_table.column_buffers), 2)
    decimal_mark = number_formats.detect_decimal_mark(
        pa.chunked_array(
            [cells.load_values(0, sample_row_count) for cells in raw_table.column_buffers], pa.string()
        )
    )
    if decimal_mark == ",":
        notes.append("Numbers were read with a decimal comma.")
    used_names = set(raw_table.column_names)
    columns = []
    file_missing_tokens: set[str] = set()
    for column_index, name in enumerate(raw_table.column_names):
        raw_buffer = raw_table.column_buffers.pop(0)
        cells = (
            raw_buffer.load_values() if row_filter is None else raw_buffer.load_values().filter(row_filter)
        )
        if name == "" and not number_formats.normalize_text_array(cells).is_valid().true_count:
            continue
        column = Column(_generate_column_name(column_index, used_names) if name == "" else name, raw_buffer)
        is_id = str(column.name) in id_names or is_subject_id_header(name)
        declared_codes = code_spec.get_codes(column.name, is_id=str(column.name) in id_names)
        # In a comma-separated file, a cell such as "1,2" elsewhere does not make 2.564 a grouped integer.
        is_mark_unknown = (
            raw_table.separator == decimal_mark == "," and not pc.match_substring(cells, ",").true_count
        )
        column, missing_tokens = _infer_column(
            column,
            cells,
            None if is_mark_unknown else decimal_mark,
            is_id,
            [item for item in declared_codes if not number_formats.is_numeral(item)],
        )
        if (
            is_mark_unknown or (raw_table.separator == ";" and decimal_mark is None)
        ) and pa.types.is_floating(column.buffer.type):
            _reject_ambiguous_points(column.name, cells)
        if raw_table.separator and is_text(column.buffer.type):
            _reject_unclosed_quotes(column.name, cells, raw_table.separator, len(raw_table.column_names))
        columns.append(column)
        file_missing_tokens |= missing_tokens
    columns = [
        _mask_missing_tokens(item, file_missing_tokens)
        if is_text(item.buffer.type) and not item.is_mixed
        else item
        for item in columns
    ]
    if len(columns) == 1 and not id_names:
        _reject_free_text(columns[0])
    return Table(_deduplicate_column_names(columns, notes), notes=[*raw_table.notes, *notes])


def _generate_column_name(column_index: int, used_names: set[Any]) -> str:
    """Return pandas' name for the unnamed column at `column_index`, as models trained on the file expect."""
    name = f"Unnamed: {column_index}"
    return f"{name}.1" if name in used_names else name


def _infer_column(
    column: Column, cells: pa.Array, decimal_mark: DecimalMark | None, is_id: bool, declared_codes: list[str]
) -> tuple[Column, set[str]]:
    """Return `column` with `cells` converted to the inferred type, and the tokens parsed as missing."""
    numbers = _try_cast_to_float(cells, decimal_mark) if not is_id else None
    if numbers is not None:
        return column.replace_values(_narrow_numeric_type(numbers, cells, column.name)), set()
    text = pc.ascii_trim_whitespace(cells)
    if declared_codes:
        text = mask_values(text, match_tokens(text, declared_codes))
    token_mask = match_tokens(text, number_formats.MISSING_TOKENS | {""})
    missing_tokens = set(text.filter(token_mask).unique().to_pylist()) - {""}
    non_missing_cells = mask_values(text, token_mask)
    notes = [f"{format_names(sorted(missing_tokens))} was read as missing."] if missing_tokens else []
    if (
        non_missing_cells.null_count == len(non_missing_cells)
        and missing_tokens & number_formats.CATEGORY_LIKE_TOKENS
    ):
        return column.replace_values(number_formats.normalize_text_array(text)), set()
    if is_id and pc.match_substring_regex(non_missing_cells, _LOSSLESS_ID_PATTERN).false_count:
        return column.replace_values(number_formats.normalize_text_array(text)), set()
    numbers = _try_cast_to_float(non_missing_cells, decimal_mark)
    if numbers is not None:
        return column.replace_values(
            _narrow_numeric_type(numbers, non_missing_cells, column.name), *notes
        ), missing_tokens
    text = number_formats.normalize_text_array(text)
    non_missing_cells = mask_values(text, match_tokens(text, number_formats.MISSING_TOKENS))
    distinct_values = non_missing_cells.unique().drop_null()
    if not match_tokens(pc.ascii_lower(distinct_values), ("true", "false")).false_count:
        return column.replace_values(
            pc.equal(pc.ascii_lower(non_missing_cells), "true"), *notes
        ), missing_tokens
    if not pc.match_substring_regex(distinct_values, r"^\PL*\pN").true_count:
        return column.replace_values(text), set()
    numerals, ambiguous_value = _normalize_numerals(
        number_formats.normalize_digits(non_missing_cells), decimal_mark
    )
    if ambiguous_value:
        return _build_ambiguous_column(column, non_missing_cells, ambiguous_value), set()
    if numerals.null_count == non_missing_cells.null_count:
        return column.replace_values(
            _narrow_numeric_type(numerals.cast(pa.float64()), numerals, column.name), *notes
        ), missing_tokens
    return _build_mixed_column(column, text, numerals, decimal_mark), set()


def _build_mixed_column(
    column: Column, text: pa.Array, numerals: pa.Array, decimal_mark: DecimalMark | None
) -> Column:
    """Return `column` as text, with `is_mixed` set if most of its non-missing cells are numeric."""
    non_numeric_mask = pc.and_not(
        numerals.is_null(), pc.or_(text.is_null(), match_tokens(text, number_formats.MISSING_TOKENS))
    )
    accounting_count = pc.match_substring_regex(text, _ACCOUNTING_NEGATIVE_PATTERN).true_count
    if non_numeric_mask.true_count - accounting_count >= len(numerals) - numerals.null_count:
        return column.replace_values(text)
    row_index = pc.index(non_numeric_mask, True).as_py()
    note = (
        f"{non_numeric_mask.true_count} cell(s) are not numbers, first {text[row_index].as_py()[:60]!r} in "
        f"row {row_index + 1}."
    )
    # Normalize the other cells, so that a later conversion error names one of the non-numeric cells.
    missing_mask = match_tokens(text, number_formats.MISSING_TOKENS - number_formats.CATEGORY_LIKE_TOKENS)
    text = mask_values(pc.coalesce(numerals, text) if decimal_mark == "," else text, missing_mask)
    return replace(column.replace_values(text, note), is_mixed=True)


def _build_ambiguous_column(column: Column, cells: pa.Array, ambiguous_value: str) -> Column:
    note = (
        f"The comma in {ambiguous_value!r} may mark decimals or thousands, so the column was left as text. "
        "Save it with a decimal point and no thousands separator."
    )
    return replace(column.replace_values(cells, note), is_mixed=True)


def _try_cast_to_float(cells: pa.Array, decimal_mark: DecimalMark | None) -> pa.Array | None:
    """Cast `cells` to correctly rounded float64. Return None if any cell is not a float literal."""
    if decimal_mark == ",":
        if pc.match_substring(cells, ".").true_count:
            return None
        cells = pc.replace_substring(cells, ",", ".")
    try:
        if len(cells) > _TRIAL_CAST_THRESHOLD:
            cells[:64].cast(pa.float64())  # fail early: Arrow's cast continues slowly after an error
        numbers = pc.cast(cells, options=_FLOAT_CAST_OPTIONS)
    except pa.ArrowInvalid:
        return None
    return mask_values(numbers, pc.is_nan(numbers))


def _normalize_numerals(cells: pa.Array, decimal_mark: DecimalMark | None) -> tuple[pa.Array, str | None]:
    """Convert `cells` to decimal-point numerals, with null for non-numeric cells.

    The second return value is None, or a cell with an ambiguous comma, in which case `cells` is unchanged.
    """
    point_mask, comma_mask = number_formats.match_number_formats(cells)
    if decimal_mark != "." and point_mask.true_count != comma_mask.true_count:
        decimal_mark = "." if point_mask.true_count > comma_mask.true_count else ","
    if decimal_mark is None and not point_mask.false_count:
        ambiguous_cells = cells.filter(pc.match_substring(cells, ","))
        if len(ambiguous_cells):
            return cells, ambiguous_cells[0].as_py()
    numeral_mask = comma_mask if decimal_mark == "," else point_mask
    return number_formats.to_decimal_point(
        mask_values(cells, pc.invert(numeral_mask)), decimal_mark or "."
    ), None


def _reject_ambiguous_points(name: object, cells: pa.Array) -> None:
    """Raise `TableError` if `cells` mixes values such as 950 and 1.200, where the point is ambiguous.

    This applies to files that may use a decimal comma, if no other number determines the decimal mark.
    """
    three_digit_mask, grouped_digits_mask = (
        pc.match_substring_regex(cells, pattern) for pattern in (r"^\d{3}$", r"^[1-9]\d{0,2}\.\d{3}$")
    )
    if (
        three_digit_mask.true_count
        and grouped_digits_mask.true_count
        and not pc.match_substring_regex(cells, r"^[^.]*$|\.\d{3}$").false_count
    ):
        raise TableError(
            f"In column {name!r}, the point in {cells.filter(grouped_digits_mask)[0].as_py()!r} may mark "
            "decimals or thousands. Save the file as comma-separated values without thousands separators."
        )


def _narrow_numeric_type(numbers: pa.Array, cells: pa.Array, name: object) -> pa.Array:
    """Return int64 for integer literals, `cells` if conversion would lose digits, and otherwise `numbers`."""
    if numbers.null_count == len(numbers) or not _is_integer_valued(numbers):
        return numbers
    if not pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-")).false_count:
        zero_padded_count = pc.and_(
            pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1)
        ).true_count
        if zero_padded_count and (
            is_id_header(name) or len(cells.drop_null().unique()) == len(cells) - cells.null_count
        ):
            return cells
        max_abs_value = pc.max(pc.abs(numbers)).as_py()
        if max_abs_value >= (_MAX_EXACT_INTEGER if cells.null_count else 2**63):
            return cells
        return cells.cast(pa.int64())
    return numbers


def _is_integer_valued(numbers: pa.Array) -> bool:
    if (numbers[0].as_py() or 0) % 1 > 0:  # fast path for most float columns
        return False
    return not pc.equal(pc.floor(numbers), numbers).false_count


def _mask_missing_tokens(column: Column, file_missing_tokens: set[str]) -> Column:
    """Replace tokens such as "NA" in the text `column` with null, or keep them as categories.

    A token is missing if it is in `file_missing_tokens`, the tokens of the file's numeric columns, unless
    `column` also has empty cells or consists of two-letter codes, where NA is North America or Namibia.
    """
    cells = column.buffer.load_values()
    present_tokens = set(
        cells.filter(match_tokens(cells, number_formats.MISSING_TOKENS)).unique().to_pylist()
    )
    if not present_tokens:
        return column
    tokens_to_mask = present_tokens & number_formats.UNAMBIGUOUS_MISSING_TOKENS
    if not cells.null_count and pc.match_substring_regex(cells, "^[A-Z]{2}$").false_count:
        tokens_to_mask |= (present_tokens & file_missing_tokens) - number_formats.CATEGORY_LIKE_TOKENS
    notes = [f"{format_names(sorted(tokens_to_mask))} was read as missing."] if tokens_to_mask else []
    if category_tokens := sorted(present_tokens - tokens_to_mask):
        notes.append(
            f"{format_names(category_tokens)} was kept as a level. If it means missing, list it in "
            "missing_codes."
        )
    return column.replace_values(mask_values(cells, match_tokens(cells, tokens_to_mask)), *notes)


def _reject_unclosed_quotes(name: object, cells: pa.Array, separator: str, column_count: int) -> None:
    """Raise `TableError` if one of `cells` contains a complete row, which indicates an unclosed quote."""
    escaped_separator = re.escape(separator)
    embedded_row_pattern = re.compile(
        rf"[\r\n](?:[^\r\n{escaped_separator}]*{escaped_separator}){{{max(column_count - 1, 2)},}}"
    )
    distinct_values = cells.unique()
    for cell in distinct_values.filter(pc.match_substring_regex(distinct_values, r"[\r\n]")).to_pylist():
        # A separator followed by a space is treated as punctuation in free text.
        if embedded_row_pattern.search(cell.replace(f"{separator} ", " ")):
            raise TableError(
                f"In column {name!r}, a quote before {cell[:20]!r} is not closed on its line, "
                "so the rows below it became part of that cell. Remove or double the quote."
            )


def _reject_free_text(column: Column) -> None:
    lines = column.buffer.load_values()
    if (
        is_text(lines.type)
        and not (column.is_mixed or is_id_header(column.name))
        and len(lines.unique()) == len(lines)
    ):
        raise TableError(
            f"The file is not a table: its lines, such as {str(column.name)[:40]!r}, contain no "
            "comma, semicolon or tab. If another character separates the columns, set separator."
        )


def _deduplicate_column_names(columns: list[Column], notes: list[str]) -> list[Column]:
    """Merge `columns` with equal names and values. If the values differ, add a suffix to each name."""
    name_counts = Counter(column.name for column in columns)
    for name in [name for name, name_count in name_counts.items() if name_count > 1]:
        first_column, *duplicates = same_name_columns = [column for column in columns if column.name == name]
        if all(
            duplicate.buffer.load_values().equals(first_column.buffer.load_values())
            for duplicate in duplicates
        ):
            columns = [column for column in columns if column not in duplicates]
            notes.append(f"Column {name!r} is repeated with the same values, and was kept once.")
        else:
            new_names = {
                column: f"{name} ({suffix_number})"
                for suffix_number, column in enumerate(same_name_columns, 1)
            }
            columns = [
                replace(column, name=new_names[column]) if column in new_names else column
                for column in columns
            ]
            notes.append(
                f"Different columns are called {name!r}. They are now {format_names(new_names.values())}."
            )
    return columns
