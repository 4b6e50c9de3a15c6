"""Reader for Excel workbooks (xlsx and xls)."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from shapward.errors import TableError, format_names
from shapward.tables import limits
from shapward.tables.column_buffer import ColumnBuffer, SpillBuffer
from shapward.tables.file_options import FileOptions
from shapward.tables.header_detection import HEADER_SEARCH_ROWS, buffer_rows, find_header
from shapward.tables.number_formats import disambiguate_float_literal, is_numeral
from shapward.tables.table import RawTable

_LIMIT_REMEDY = "This limit applies only to workbooks: save the sheet as CSV."
_NONEMPTY_CELL_PATTERN = re.compile(rb"""\sr\s*=\s*["']([A-Za-z]+)(\d+)["'][^<>]*(?<!/)>""")
_TIME_PATTERN = re.compile(r"\d\d:\d\d:\d\d(?:\.\d+)?")
_EPOCH_YEAR_DATE_PATTERN = re.compile(rf"190[04]-\d\d-\d\d(?:T{_TIME_PATTERN.pattern})?")


def read_workbook(path: Path, spill_buffer: SpillBuffer, options: FileOptions) -> RawTable:
    import python_calamine as calamine

    notes = _validate_workbook(path) if zipfile.is_zipfile(path) else []
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            if options.sheet not in (None, *workbook.sheet_names):
                raise TableError(
                    f"sheet must be one of {format_names(workbook.sheet_names)}, got {options.sheet!r:.60}."
                )
            visible_names = [
                metadata.name
                for metadata in workbook.sheets_metadata
                if metadata.visible == calamine.SheetVisibleEnum.Visible
            ]
            sheets = [
                workbook.get_sheet_by_name(name, load_merged_cells=True)
                for name in ([options.sheet] if options.sheet else visible_names)
            ]
    except calamine.PasswordError:
        raise TableError("The workbook is password-protected. Save an unprotected copy.") from None
    except calamine.CalamineError as error:
        raise TableError(f"The workbook cannot be parsed ({error}). Save it as xlsx or CSV.") from None
    sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        raise TableError(
            "The sheet is empty." if options.sheet else "The workbook's visible sheets are empty."
        )
    sheet: Any = max(sheets, key=lambda candidate: candidate.height * candidate.width)
    if other_sheets := [candidate for candidate in sheets if candidate is not sheet]:
        if not all(_is_notes_sheet(candidate, sheet.height) for candidate in other_sheets):
            raise TableError(
                "The workbook has several tables. Set sheet to one of "
                f"{format_names([candidate.name for candidate in sheets])}."
            )
        other_names = format_names([candidate.name for candidate in other_sheets])
        notes.append(f"Sheet {sheet.name!r} was read, and {other_names} left out. Set sheet to read another.")
    rows = _iterate_rows(sheet)
    head_rows = list(islice(rows, HEADER_SEARCH_ROWS + max([sheet.start[0], *(options.header_rows or ())])))
    header = find_header(head_rows, options.header_rows)
    column_buffers = buffer_rows(
        chain(head_rows[header.data_start_index :], rows), len(header.column_names), spill_buffer
    )
    for column_index, name in enumerate(header.column_names):
        if _has_overflowing_times(column_buffers[column_index]):
            cells = column_buffers[column_index].load_values().to_pylist()
            column_buffers[column_index] = spill_buffer.create_column(
                pa.array([cell and _convert_time_to_seconds(cell) for cell in cells], pa.string())
            )
            notes.append(f"Column {name!r} has times of 24 hours or more, and was read as seconds.")
    return RawTable(header.column_names, column_buffers, [*notes, *header.notes])


def _has_overflowing_times(column_buffer: ColumnBuffer) -> bool:
    """Return whether the column holds `h:mm` durations. calamine reads 24 hours or more as an early date."""
    if column_buffer.null_count == column_buffer.row_count:
        return False
    cells = column_buffer.load_values()
    early_dates = cells.filter(pc.match_substring_regex(cells, f"^{_EPOCH_YEAR_DATE_PATTERN.pattern}$"))
    if not 0 < len(early_dates) == pc.match_substring_regex(cells, r"^\d{4}-\d\d-\d\d").true_count:
        return False
    # One repeated day, such as 1900-01-01, is a placeholder for an unknown date.
    return bool(pc.match_substring_regex(cells, f"^{_TIME_PATTERN.pattern}$").true_count) or (
        len(pc.utf8_slice_codeunits(early_dates, 0, 10).unique()) > 1
        and bool(pc.match_substring(early_dates, "T").true_count)
    )


def _convert_time_to_seconds(cell: str) -> str:
    """Return the seconds in a time or a date of the epoch's year, and any other `cell` unchanged."""
    with suppress(ValueError):
        if _TIME_PATTERN.fullmatch(cell):
            return _format_cell(datetime.combine(date.min, time.fromisoformat(cell)) - datetime.min)
        # Excel counts a February 29, 1900, so days 59 and 60 both arrive as February 28.
        if _EPOCH_YEAR_DATE_PATTERN.fullmatch(cell) and not cell.startswith("1900-02-28"):
            timestamp = datetime.fromisoformat(cell)
            epoch_1900 = datetime(1899, 12, 31 if timestamp.month < 3 else 30)
            return _format_cell(timestamp - (epoch_1900 if timestamp.year == 1900 else datetime(1904, 1, 1)))
    return cell


def _is_notes_sheet(sheet: Any, data_height: int) -> bool:
    """Return whether `sheet` has no column with two numbers, and one column or under `data_height` rows."""
    columns = zip(
        *islice(_iterate_rows(sheet), sheet.start[0], sheet.start[0] + HEADER_SEARCH_ROWS), strict=True
    )
    return (sheet.width == 1 or sheet.height < data_height) and all(
        sum(map(is_numeral, column)) < 2 for column in columns
    )


def _iterate_rows(sheet: Any) -> Iterator[list[str]]:
    """Yield the rows of `sheet` from row 1, with the value of a merged range in each of its cells.

    A range that starts in the first column is a title, a footnote or a row label, and fills only that column.
    A row without a value of its own stays empty, so that rows merged for layout are not duplicated.
    """
    ranges_by_top_row: dict[int, list[tuple[int, int, int]]] = {}
    for (top, left), (bottom, right) in sheet.merged_cell_ranges:
        if 0 <= (start := left - sheet.start[1]) < sheet.width:
            stop = min(right - sheet.start[1] + 1, sheet.width) if start else 1
            ranges_by_top_row.setdefault(top, []).append((start, stop, bottom))
    merged_cells: dict[int, tuple[str, int]] = {}
    for row_index, cells in enumerate(sheet.iter_rows()):
        row = [_format_cell(cell) for cell in cells]
        for start, stop, bottom in ranges_by_top_row.get(row_index, ()):
            merged_cells |= dict.fromkeys(range(start, stop), (row[start], bottom))
        if merged_cells and any(row):
            for column_index, (value, bottom) in merged_cells.items():
                if row_index <= bottom:
                    row[column_index] = row[column_index] or value
        yield row


def _format_cell(cell: object) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        return disambiguate_float_literal(repr(cell).removesuffix(".0"))
    return cell.isoformat() if isinstance(cell, date | time) else str(cell)


def _validate_workbook(path: Path) -> list[str]:
    """Validate the xlsx file at `path` and return notes on its error cells.

    The size limits must be checked before calamine allocates the bounding rectangle of each sheet's cells.
    """
    cell_counts: Counter[str] = Counter()
    with zipfile.ZipFile(path) as archive:
        uncompressed_bytes = sum(member.file_size for member in archive.infolist())
        limits.check_limit(uncompressed_bytes, limits.MAX_WORKBOOK_BYTES, "uncompressed bytes", _LIMIT_REMEDY)
        limits.check_compression_ratio(uncompressed_bytes, path.stat().st_size)
        for name in archive.namelist():
            if not name.endswith("calcChain.xml"):
                with archive.open(name) as xml_file:
                    _count_cells(xml_file, cell_counts)
    if cell_counts["uncalculated"]:
        raise TableError(
            f"{cell_counts['uncalculated']} formula(s) in the workbook have never been calculated. "
            "Open it in a spreadsheet program and save it again."
        )
    return [f"{cell_counts['errors']} error cell(s), such as #DIV/0!, were read as missing."] * bool(
        cell_counts["errors"]
    )


def _count_cells(xml_file: IO[bytes], cell_counts: Counter[str]) -> None:
    row_count = column_count = 0
    remainder = b""
    while block := xml_file.read(2**22):
        xml, closing_tag, remainder = (remainder + block).rpartition(b"c>")
        remainder = remainder[-4096:]
        if cell_references := _NONEMPTY_CELL_PATTERN.findall(xml + closing_tag):
            column_labels, row_labels = map(set, zip(*cell_references, strict=True))
            row_count = max(row_count, *(int(row_label[:12]) for row_label in row_labels))
            column_count = max(column_count, *map(_parse_column_letters, column_labels))
            limits.check_limit(
                cell_counts["cells"] + row_count * column_count,
                limits.MAX_SHEET_CELLS,
                "cells",
                _LIMIT_REMEDY,
            )
        cell_counts["errors"] += xml.count(b' t="e"')
        if b"</f>" in xml:
            cell_counts["uncalculated"] += len(
                re.findall(rb'(?<!t="str")><f>[^<]*</f>(?:<v ?/>|<v></v>|</)', xml)
            )
    cell_counts["cells"] += row_count * column_count


def _parse_column_letters(letters: bytes) -> int:
    return sum(
        (letter - ord("@")) * 26**exponent for exponent, letter in enumerate(letters.upper()[:8][::-1])
    )
