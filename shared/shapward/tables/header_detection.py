"""Detect the header and data rows of a sheet or text file, skipping titles, units, totals and footnotes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest
from statistics import median_high
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shapward.errors import TableError
from shapward.tables import limits
from shapward.tables.column_buffer import BATCH_CELL_COUNT, ColumnBuffer, SpillBuffer
from shapward.tables.id_columns import is_id_header, is_subject_id_header
from shapward.tables.number_formats import MISSING_TOKENS, is_numeral, normalize_text
from shapward.tables.quantities import is_known_unit
from shapward.tables.table import RawTable

HEADER_SEARCH_ROWS = 200
"""The number of leading rows that are searched for the header."""
_FOOTER_SEARCH_ROWS = 12
_SUMMARY_LABEL_PATTERN = re.compile(
    r"((grand )?totals?|sum|summe|gesamt|mean|average|median|sd|std|stdev|min|max|count):?", re.IGNORECASE
)
_UNIT_PATTERN = re.compile(r"[(\[].*[)\]]|units?|-?", re.IGNORECASE)
_VALUE_PATTERN = re.compile(r"\d+[-/.]\d+[-/.]\d+([ T].*)?|\d\d:\d\d:[\d.]+|true|false", re.IGNORECASE)
"""Matches dates, times and booleans, which, like numbers, are not column names."""
_BODY_SAMPLE_ROWS = 50
_MAX_NOTE_ROWS = 20
_TOO_FEW_NAMES_MESSAGE = (
    "The row above the data has too few column names. For a single column, set separator to 'tab'. Otherwise "
    "set header_rows to the rows that hold the names, counted from 1, or to [] if there are none."
)

Row = Sequence[str]


@dataclass(frozen=True)
class Header:
    column_names: list[Any]
    data_start_index: int
    """The index of the first data row."""
    notes: list[str]


def find_header(head_rows: Sequence[Row], header_rows: Sequence[int] | None) -> Header:
    """Return the column names and the first data row in `head_rows`, which includes blank rows.

    `header_rows` are the numbers of the rows with the names, from 1. If it is None, one row is detected.
    """
    rows = {
        row_index: list(map(normalize_text, row))
        for row_index, row in enumerate(head_rows)
        if any(map(str.strip, row))
    }
    if not rows:
        raise TableError("The file is empty: the rows searched for a header contain no values.")
    limits.check_limit(max(map(len, rows.values())), limits.MAX_COLUMNS, "columns")
    if header_rows is None:
        first_index = _find_header_index(rows)
        header_indexes = _resolve_header_indexes(rows, first_index)
    else:
        header_indexes = [row_number - 1 for row_number in header_rows]
        if empty_rows := [row_number for row_number in header_rows if row_number - 1 not in rows]:
            raise TableError(f"header_rows contains {empty_rows[0]}, but row {empty_rows[0]} is empty.")
        first_index = min(rows)
    title_row_count = sum(row_index < min(header_indexes, default=first_index) for row_index in rows)
    notes = [f"{title_row_count} row(s) above the column names were skipped."] if title_row_count else []
    if not header_indexes:
        notes.append("The first row holds values, not names, so the columns are numbered from 0.")
        return Header(list(range(len(rows[first_index]))), first_index, notes)
    column_names, last_index = (
        _join_header_rows([rows[index] for index in header_indexes]),
        header_indexes[-1],
    )
    for row_index, labels in _find_label_rows(rows, last_index).items():
        is_adjacent = not any(last_index < index < row_index for index in rows)
        if is_adjacent and (
            _is_units_row(rows[row_index], column_names, labels)
            or (header_rows and len(set(labels.values())) > 1)
        ):
            notes.append(f"Row {row_index + 1} holds units or descriptions, and was skipped.")
            last_index = row_index
        elif header_rows is None:
            raise _build_header_error(
                f"rows {header_indexes[0] + 1} and {row_index + 1} both look like names"
            )
    if header_rows is None and (later_index := _find_later_header(rows, last_index)) is not None:
        raise _build_header_error(f"rows {header_indexes[0] + 1} and {later_index + 1} both look like names")
    body_rows = [row for row_index, row in rows.items() if row_index > last_index]
    return Header(_align_column_names(column_names, body_rows), last_index + 1, notes)


def _find_later_header(rows: dict[int, list[str]], header_index: int) -> int | None:
    """Return the index of a row that may be the header, if row `header_index` may begin a list of notes.

    Notes of the form "key, value" are as wide as a table of two columns. A candidate header has two text
    cells that occur nowhere else. It must also follow an empty row, contain an id header, or precede two
    columns without other free text.
    """
    if _count_nonempty_cells(rows[header_index]) != 2 or is_id_header(rows[header_index][0]):
        return None
    body_rows = {index: list(filter(None, row)) for index, row in rows.items() if index > header_index}
    cell_counts = Counter(cell for row in body_rows.values() for cell in row)
    free_texts = {
        cell
        for cell, count in cell_counts.items()
        if count == 1 and _is_text_cell(cell) and not _is_value_cell(cell)
    }
    for row_index, row in islice(body_rows.items(), _MAX_NOTE_ROWS):
        later_rows = [cells for index, cells in body_rows.items() if index > row_index]
        if (
            len(row) == 2
            and free_texts.issuperset(row)
            and len(later_rows) > 1
            and (
                row_index - 1 not in rows
                or any(map(is_id_header, row))
                or all(map(free_texts.isdisjoint, later_rows))
            )
        ):
            return row_index
    return None


def _build_header_error(cause: str) -> TableError:
    return TableError(
        f"The header is ambiguous: {cause}. Set header_rows to the rows that hold the column names, counted "
        "from 1: [1] for the first row, [1, 2] to combine two rows, or [] if there are no names."
    )


def _join_header_rows(header_rows: Sequence[Row]) -> list[str]:
    """Join the cells of each column. A group name extends over the empty cells to its right."""
    names, previous_cells = [], [""] * len(header_rows)
    for column_cells in zip_longest(*header_rows, fillvalue=""):
        depth = next((index for index, cell in enumerate(column_cells) if cell), 0)
        previous_cells = [*previous_cells[:depth], *column_cells[depth:]]
        names.append(" ".join(dict.fromkeys(filter(None, previous_cells))))
    return names


def _resolve_header_indexes(rows: dict[int, list[str]], index: int) -> list[int]:
    """Return the index of the header row, at or directly below `index`, or [] if row `index` is data."""
    body_rows = [row for row_index, row in rows.items() if row_index > index][:_BODY_SAMPLE_ROWS]
    if _is_data_row(rows[index], body_rows):
        if not rows.get(index - 1, "#")[0].startswith("#"):
            raise TableError(_TOO_FEW_NAMES_MESSAGE)
        return []
    # The first name may be empty, as above a pandas index.
    is_group_row = not _has_distinct_names([rows[index][0] or "\0", *rows[index][1:]], body_rows)
    if is_group_row and index + 1 in _find_label_rows(rows, index):
        if not _has_distinct_names(rows[index + 1], body_rows):
            raise _build_header_error(f"neither row {index + 1} nor row {index + 2} names every column")
        return [index + 1]
    first_cells = [row[0] for row in body_rows]
    if (
        is_group_row
        and rows[index][0]
        and first_cells[:1] in ([""], rows[index][:1])
        and all(first_cells[1:])
    ):
        raise _build_header_error(
            f"row {index + 1} does not name every column, and may continue in the next row"
        )
    if any(rows.get(index - 1, ())[1:]) and not _has_distinct_names(rows[index], body_rows):
        raise _build_header_error(f"row {index + 1} does not name every column, and row {index} has names")
    return [index]


def _has_distinct_names(row: Row, body_rows: Sequence[Row]) -> bool:
    """Return whether `row` has a distinct name for each of its columns that has a value in `body_rows`."""
    names = [name for name, *cells in zip(row, *_pad_rows(body_rows, len(row)), strict=True) if any(cells)]
    return all(names) and len(set(names)) == len(names)


def _pad_rows(rows: Iterable[Row], width: int) -> list[Row]:
    return [[*row[:width], *[""] * (width - len(row))] for row in rows]


def _is_value_cell(cell: str) -> bool:
    return is_numeral(cell.lstrip("<>≤≥= ")) or bool(_VALUE_PATTERN.fullmatch(cell))


def _find_label_rows(rows: dict[int, list[str]], header_index: int) -> dict[int, dict[int, str]]:
    """Find the rows below `header_index` that are not data: more names, units or question text.

    Such a row has no number and no repeated category, and has labels: questions, or text in numeric columns.
    Returns {row index: {column index: label}}.
    """
    row_indexes = [row_index for row_index in rows if row_index > header_index][:_BODY_SAMPLE_ROWS]
    text_indexes = [row_index for row_index in row_indexes if not any(map(_is_value_cell, rows[row_index]))]
    if not text_indexes:
        return {}
    columns = list(zip_longest(*(rows[row_index] for row_index in row_indexes), fillvalue=""))
    is_numeric = [
        0
        < 2 * sum(map(_is_value_cell, column))
        >= sum(map(_is_text_cell, column)) + sum(map(is_numeral, column))
        for column in columns
    ]
    label_rows: dict[int, dict[int, str]] = {}
    for position, row_index in enumerate(row_indexes):
        row = rows[row_index]
        is_dash_row = set(row) <= {"", "-"}  # the units of dimensionless columns
        texts = {
            index: cell for index, cell in enumerate(row) if _is_text_cell(cell) or (is_dash_row and cell)
        }
        if row_index not in text_indexes or any(columns[index].count(texts[index]) > 1 for index in texts):
            continue
        is_adjacent = position == len(label_rows)
        labels = {
            index: text
            for index, text in texts.items()
            if is_numeric[index] or (is_adjacent and text[-1] == "?")
        }
        # Further down, only a row that labels every numeric column can be the header below rows of notes.
        if labels and (
            is_adjacent
            or (
                len(labels) == sum(is_numeric)
                and len(texts) == len(columns)
                and (len(set(labels.values())) > 1 or row_index - 1 not in rows or is_id_header(row[0]))
            )
        ):
            label_rows[row_index] = labels
    return label_rows


def _is_text_cell(cell: str) -> bool:
    return bool(cell) and cell not in MISSING_TOKENS and not is_numeral(cell)


def _count_nonempty_cells(row: Row) -> int:
    return sum(map(bool, row))


def _find_header_index(rows: dict[int, list[str]]) -> int:
    """Return the index of the first of `rows` with at least 75% of the maximum count of distinct text cells.

    The search ends at the first mostly non-empty row that contains a number.
    """
    median_cell_count = median_high(map(_count_nonempty_cells, rows.values()))
    scores = {}
    for (row_index, row), (_, next_row) in pairwise([*rows.items(), (0, [""])]):
        is_comment = row[0].startswith("#") and (
            next_row[0].startswith("# ") or not any(map(is_numeral, next_row))
        )
        if is_comment or 2 * _count_nonempty_cells(row) + (not row[0]) <= median_cell_count:
            continue
        scores[row_index] = len(set(filter(_is_text_cell, row))) + (not row[0] and all(row[1:]))
        if any(map(is_numeral, row)) and _count_nonempty_cells(row) > 0.75 * median_cell_count:
            break
    max_score = max(scores.values(), default=0)
    return next(
        (row_index for row_index, score in scores.items() if score >= 0.75 * max_score), next(iter(rows))
    )


def _is_data_row(row: Row, body_rows: Sequence[Row]) -> bool:
    """Return whether `row` is data, not a header. Column indexes, or years after a name, are a header."""
    if not any(map(is_numeral, row)) or is_subject_id_header(row[0]):
        return False
    columns = list(zip(row, *_pad_rows(body_rows, len(row)), strict=True))
    text_columns = [column for column in columns if _is_text_cell(column[0])]
    if any(any(map(is_numeral, column)) for column in text_columns):
        return False
    if any(column[0] in column[1:] for column in text_columns):
        return True
    numeric_columns = [column for column in columns if is_numeral(column[0])]
    numerals = [column[0] for column in numeric_columns]
    if numerals in ([str(start + offset) for offset in range(len(numerals))] for start in (0, 1)):
        is_ambiguous = bool(row[0]) and all(column[0] in column[1:] for column in numeric_columns)
    elif row[0] and not (text_columns and all(map(str.isdecimal, numerals))):
        return True
    else:
        values = [pd.to_numeric(np.array(column, object), errors="coerce") for column in numeric_columns]
        is_ambiguous = any(
            (column[1:] >= column[0]).any() and (column[1:] <= column[0]).any() for column in values
        )
    if is_ambiguous:
        raise _build_header_error("the first row has numbers, which may be column names or values")
    return False


def _is_units_row(row: Row, column_names: Row, labels: dict[int, str]) -> bool:
    """Return whether the cells of `row` other than `labels` are empty, bracketed or equal to their name.

    A row of labels only may instead be the header below a row of notes, so it must contain a unit.
    """
    if len(labels) == len(row) and not any(
        is_known_unit(cell) or _UNIT_PATTERN.fullmatch(cell) for cell in row
    ):
        return False
    return len(row) > 1 and all(
        index in labels or cell == name or _UNIT_PATTERN.fullmatch(cell)
        for index, (cell, name) in enumerate(zip(row, column_names, strict=False))
    )


def _align_column_names(column_names: list[str], body_rows: Sequence[Row]) -> list[str]:
    """Align `column_names` with `body_rows` if the header has an extra or missing field at one end."""
    column_count = Counter(map(len, body_rows)).most_common(1)[0][0] if body_rows else len(column_names)
    if column_names[0] == "#" and len(column_names) > column_count:
        return column_names[1:]  # numpy.savetxt writes the names as a comment
    if len(column_names) == 1 < column_count:
        raise TableError(_TOO_FEW_NAMES_MESSAGE)
    if column_count == len(column_names) + 1:
        # R's write.table omits the header field of the row names.
        return ["", *column_names] if any(row[-1] for row in body_rows) else [*column_names, ""]
    return column_names[:column_count] if not any(column_names[column_count:]) else column_names


def buffer_rows(rows: Iterable[Row], column_count: int, spill_buffer: SpillBuffer) -> list[ColumnBuffer]:
    """Transpose `rows`, each of `column_count` strings, into one `ColumnBuffer` per column."""
    column_buffers = [ColumnBuffer(spill_buffer) for _ in range(column_count)]
    rows = iter(rows)
    while batch := list(islice(rows, max(BATCH_CELL_COUNT // 8 // column_count, 16))):
        limits.check_shape(column_buffers[0].row_count + len(batch), column_count)
        for column_buffer, column_values in zip(column_buffers, zip(*batch, strict=True), strict=True):
            column_buffer.append_values(pa.array([text or None for text in column_values], pa.string()))
    return column_buffers


def find_data_rows(raw_table: RawTable) -> tuple[np.ndarray, list[str]]:
    """Return a boolean mask of the data rows of `raw_table`, and notes on the skipped rows."""
    row_count = raw_table.column_buffers[0].row_count
    data_mask = np.zeros(row_count, dtype=bool)
    for column_buffer in sorted(raw_table.column_buffers, key=lambda column_buffer: column_buffer.null_count):
        data_mask |= column_buffer.load_values().is_valid().to_numpy(zero_copy_only=False)
        if data_mask.all():
            break
    if not data_mask.any():
        return data_mask, []
    if len(raw_table.column_buffers) == 1:
        return np.ones(row_count, dtype=bool), []
    notes = []
    stop_index = row_count - int(data_mask[::-1].argmax())
    footer_start = _find_footer_start(raw_table, stop_index)
    if footer_start < stop_index:
        notes.append(
            f"{data_mask[footer_start:].sum()} row(s) of totals or footnotes below the table were skipped."
        )
    blank_row_count = footer_start - int(data_mask[:footer_start].sum())
    if blank_row_count and any(
        column_buffer.load_values(0, footer_start).null_count == blank_row_count
        for column_buffer in raw_table.column_buffers
    ):
        notes.append(f"{blank_row_count} empty row(s) were skipped.")
    else:
        # Every column has other missing values, so an empty row may be a subject with no measurements.
        data_mask[:] = True
    data_mask[footer_start:] = False
    return data_mask, notes


def _find_footer_start(raw_table: RawTable, stop_index: int) -> int:
    """Return the index of the first footer row (totals, or footnotes after a blank row), or `stop_index`."""
    start_index = max(stop_index - _FOOTER_SEARCH_ROWS, 1)
    trailing_cells = pa.concat_arrays(
        [column_buffer.load_values(start_index, stop_index) for column_buffer in raw_table.column_buffers]
    )
    footer_start = stop_index
    for row_index in reversed(range(start_index, stop_index)):
        row = trailing_cells[row_index - start_index :: stop_index - start_index].to_pylist()
        nonempty_cells = [(column_index, cell) for column_index, cell in enumerate(row) if cell]
        if not nonempty_cells or _is_summary_row(raw_table, nonempty_cells, row_index):
            footer_start = row_index
        elif len(nonempty_cells) > 1 or len(row) < 3 or " " not in nonempty_cells[0][1].strip():
            break
    return footer_start


def _is_summary_row(raw_table: RawTable, nonempty_cells: list[tuple[int, str]], row_index: int) -> bool:
    """Return whether row `row_index` consists of a label such as "Total" followed only by numbers.

    In a categorical column the label may be a category, so most numbers must also be column sums or means.
    """
    text_cells = [
        (column_index, cell) for column_index, cell in nonempty_cells if _is_text_cell(cell.strip())
    ]
    if (
        len(text_cells) != 1
        or text_cells[0] != nonempty_cells[0]
        or not _SUMMARY_LABEL_PATTERN.fullmatch(text_cells[0][1].strip())
    ):
        return False
    labels = raw_table.column_buffers[nonempty_cells[0][0]].load_values(0, row_index + 1).drop_null()
    is_id_column = len(labels.unique()) == len(labels) and (
        row_index > 10 or is_id_header(raw_table.column_names[nonempty_cells[0][0]])
    )
    if is_id_column or is_numeral(labels[0].as_py().strip()):
        return True
    aggregate_flags = [
        _is_last_value_aggregate(raw_table.column_buffers[column_index].load_values(0, row_index + 1))
        for column_index, _ in nonempty_cells[1:6]
    ]
    return 2 * sum(aggregate_flags) > len(aggregate_flags) or not aggregate_flags


def _is_last_value_aggregate(cells: pa.Array) -> bool:
    """Return whether the last of `cells` is within 0.5% of the sum or mean of the preceding cells."""
    numbers = pd.to_numeric(pc.replace_substring(cells, ",", ".").to_pandas(), errors="coerce")
    preceding_values = numbers.iloc[:-1]
    return bool(
        np.isclose(numbers.iloc[-1], [preceding_values.sum(), preceding_values.mean()], rtol=0.005).any()
    )
