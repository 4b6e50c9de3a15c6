"""Reader for delimited text: CSV, TSV and their dialects."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.csv

from shapward.errors import TableError
from shapward.tables import limits
from shapward.tables.column_buffer import BATCH_CELL_COUNT, ColumnBuffer, SpillBuffer
from shapward.tables.file_options import FileOptions
from shapward.tables.formats.text_file import TextFile
from shapward.tables.header_detection import HEADER_SEARCH_ROWS, buffer_rows, find_header
from shapward.tables.number_formats import MISSING_TOKENS, is_numeral
from shapward.tables.table import RawTable

_IGNORED_LINE_PATTERN = re.compile(r"[\s,;|\x1a\x00]*|```\w*\s*|# .*", re.DOTALL)
_HEAD_CHARACTER_COUNT = 2**20
_MAX_DETECTION_CHARACTERS = 2**14


def read_delimited(text_file: TextFile, spill_buffer: SpillBuffer, options: FileOptions) -> RawTable:
    lines = _read_head_lines(text_file, max(options.header_rows or [0]))
    if re.search(r"[\x01-\x08\x0e-\x19]|\x00{64}", "".join(lines[:2])):
        raise TableError("The file is not a table: it contains binary data in an unrecognized format.")
    # Replace Excel's `sep=` hint and code fences with blank lines, which preserves the line numbers.
    lines = ["\n" if re.match(r'"?sep=.\W*$|```\w*\s*$', line) else line for line in lines]
    separator = options.separator or _detect_separator(lines)
    try:
        reader = _create_csv_reader(lines, separator)
        head_rows, end_line_numbers = (
            zip(*((row, reader.line_num) for row in reader), strict=True) if lines else ((), ())
        )
        header = find_header(head_rows, options.header_rows)
        column_count, skip_line_count = (
            len(header.column_names),
            end_line_numbers[header.data_start_index - 1] if header.data_start_index else 0,
        )
        limits.check_shape(text_file.line_count - skip_line_count, column_count)
        # Arrow is many times faster, but supports neither repeated spaces nor a space before a quote.
        if separator == " " or any(f'{separator} "' in line for line in lines):
            column_buffers = buffer_rows(
                _iterate_validated_rows(text_file, separator, skip_line_count, column_count),
                column_count,
                spill_buffer,
            )
        else:
            column_buffers = _parse_with_arrow(
                text_file, separator, skip_line_count, column_count, max(map(len, lines)), spill_buffer
            )
    except csv.Error as error:
        raise TableError(f"CSV parsing failed ({error}). Check the file for an unclosed quote.") from None
    return RawTable(header.column_names, column_buffers, header.notes, separator)


def _read_head_lines(text_file: TextFile, last_header_row: int) -> list[str]:
    lines: list[str] = []
    character_count = 0
    with text_file.open_text() as file:
        while len(lines) < last_header_row + HEADER_SEARCH_ROWS and (
            character_count < _HEAD_CHARACTER_COUNT or len(lines) < 8
        ):
            if not (line := file.readline(limits.MAX_ROW_BYTES + 1)):
                break
            limits.check_limit(len(line), limits.MAX_ROW_BYTES, "bytes in one row")
            limits.check_limit(max(map(line.count, "\t;|")), 2 * limits.MAX_COLUMNS, "columns")
            lines.append(line)
            character_count += len(line)
    return lines


def _create_csv_reader(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":
        lines = (line.strip(" \r\n") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _detect_separator(lines: Sequence[str]) -> str:
    import clevercsv

    text = "".join(lines)[:_MAX_DETECTION_CHARACTERS].replace("\0", "")
    dialect = clevercsv.Detector().detect(text, delimiters=[",", "\t", ";", "|"])
    # With decimal commas, and commas in the names, both the comma and the true separator split every line.
    if dialect is None or (
        dialect.delimiter == ","
        and any(all(other in line for line in lines if line.strip()) for other in ";\t")
    ):
        raise TableError("The column separator is ambiguous. Set separator to ',', ';' or 'tab'.")
    if dialect.delimiter == "," and _is_decimal_comma_column(lines):
        return "\t"
    if dialect.delimiter:
        return str(dialect.delimiter)
    # Without a delimiter, the file is one column of text, or columns of numbers that are aligned with spaces.
    rows = [row for row in map(str.split, lines) if row]
    return " " if rows and len(rows[0]) > 1 < len(rows[-1]) and any(map(is_numeral, rows[-1])) else "\t"


def _is_decimal_comma_column(lines: Sequence[str]) -> bool:
    """Return whether `lines` are a single column: one header, then numbers with a decimal comma.

    R writes the same form for row numbers and a column of integers, so 1,5 and 2,7 and so on do not qualify.
    """
    name, *cells = filter(None, map(str.strip, lines))
    return (
        "," not in name
        and all(is_numeral(cell) or cell in MISSING_TOKENS for cell in cells)
        and not all(cell.startswith(f"{row_number},") for row_number, cell in enumerate(cells, 1))
    )


def _build_field_count_error(
    line: str, field_count: int, column_count: int, separator: str, line_number: int | None
) -> TableError:
    location = "A row" if line_number is None else f"Line {line_number}"
    return TableError(
        f"{location} has {field_count} cell(s), but the header has {column_count}: {line[:60]!r}. Quote "
        f"cells that contain {separator!r} and include empty cells, or set separator or header_rows."
    )


def _iterate_validated_rows(
    text_file: TextFile, separator: str, skip_line_count: int, column_count: int
) -> Iterator[list[str]]:
    with text_file.open_text() as file:
        reader = _create_csv_reader(islice(file, skip_line_count, None), separator)
        for row in reader:
            if len(row) == column_count:
                yield row
            elif not _IGNORED_LINE_PATTERN.fullmatch(line := separator.join(row)):
                raise _build_field_count_error(
                    line, len(row), column_count, separator, skip_line_count + reader.line_num
                )


def _parse_with_arrow(
    text_file: TextFile,
    separator: str,
    skip_line_count: int,
    column_count: int,
    max_line_length: int,
    spill_buffer: SpillBuffer,
) -> list[ColumnBuffer]:
    row_errors = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if _IGNORED_LINE_PATTERN.fullmatch(row.text):
            return "skip"
        row_errors.append(
            _build_field_count_error(row.text, row.actual_columns, column_count, separator, row.number)
        )
        return "error"

    column_names = [str(column_index) for column_index in range(column_count)]
    column_buffers = [ColumnBuffer(spill_buffer) for _ in column_names]
    try:
        with text_file.open_bytes() as file:
            batches = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    column_names=column_names,
                    skip_rows=skip_line_count,
                    encoding=text_file.encoding,
                    block_size=min(max(2**20, 32 * max_line_length), limits.MAX_ROW_BYTES),
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=separator, newlines_in_values=True, invalid_row_handler=handle_invalid_row
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(column_names, pa.string()),
                    null_values=["", " "],
                    strings_can_be_null=True,
                ),
            )
            for batch in _coalesce_batches(batches):
                for column_buffer, values in zip(column_buffers, batch.columns, strict=True):
                    column_buffer.append_values(values)
    except pa.ArrowInvalid as error:
        if row_errors:
            raise row_errors[0] from None
        if "straddl" in str(error):
            raise TableError(
                "A row exceeds the CSV parser's block size (at least 1 MiB). Check for an unclosed quote."
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from None
        if not re.search("Empty CSV|skip initial", str(error)):
            raise
    return column_buffers


def _coalesce_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Concatenate small `batches` into larger ones.

    Arrow reads many blocks ahead, so its blocks must be small, but `SpillBuffer` is faster with large chunks.
    """
    pending_batches, pending_bytes = [], 0
    for batch in batches:
        pending_batches.append(batch)
        pending_bytes += batch.get_total_buffer_size()
        if pending_bytes > 8 * BATCH_CELL_COUNT:
            yield pa.concat_batches(pending_batches)
            pending_batches, pending_bytes = [], 0
    if pending_batches:
        yield pa.concat_batches(pending_batches)
