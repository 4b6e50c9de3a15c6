"""Reader for SPSS, Stata and SAS files. Missing codes declared in the file are read as null."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shapward.errors import TableError
from shapward.tables import limits
from shapward.tables.column_buffer import BATCH_CELL_COUNT, ColumnBuffer, SpillBuffer
from shapward.tables.file_options import FileOptions
from shapward.tables.missing_codes import format_code_range
from shapward.tables.number_formats import normalize_text_array
from shapward.tables.table import INVALID_DATES_NOTE, Column, Table
from shapward.tables.value_labels import group_codes_by_label

_BYTE_PRESERVING_ENCODING = "ISO-8859-1"
# pyreadstat's own conversion takes durations modulo 24 hours, and fails on one date that is out of range.
_DATE_FORMAT_PATTERN = re.compile(
    r"([AEJS]?DATE|WEEKDAT[EX]|(MMDDYY|DDMMYY|YYMMDD)[BCDNPS]?|(E|B|IS)8601DA)[\d.]*|%t?d|%td(D_m_Y|CCYY-NN-DD)"
)
_DATETIME_FORMAT_PATTERN = re.compile(
    r"(DATETIME|DTDATE|YMDHMS|DATEAMPM|MDYAMPM|(E|B|IS)8601DT|B8601DN)[\d.]*|%t[cC]"
)
_DURATION_FORMAT_PATTERN = re.compile(r"(D?TIME|HHMM|TOD|TIMEAMPM|(E|B|IS)8601TM)[\d.]*|%tcHH:MM(:SS)?")
_SECONDS_PER_DAY = 86_400
_DATE_RANGE = np.array(["0001-01-01", "10000-01-01"], "datetime64[us]")


def read_statistical_file(
    file_format: str, path: Path, spill_buffer: SpillBuffer, options: FileOptions
) -> Table:
    """Read the file at `path` with the pyreadstat function `read_<file_format>`."""
    import pyreadstat

    read_batch = partial(
        getattr(pyreadstat, f"read_{file_format}"),
        str(path),
        output_format="dict",
        disable_datetime_conversion=True,
    )
    try:
        if options.encoding is None:
            with suppress(UnicodeDecodeError, pyreadstat.ReadstatError):
                return _read_batches(read_batch, str, file_format, spill_buffer)
        # pyreadstat fails on one string that is invalid in the declared encoding, so decode each separately.
        table = _read_batches(
            partial(read_batch, encoding=_BYTE_PRESERVING_ENCODING),
            partial(_decode_string, encoding=options.encoding or "utf-8"),
            file_format,
            spill_buffer,
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, ValueError, OverflowError) as error:
        raise TableError(
            f"The {file_format} file cannot be parsed ({error}). Export it again, or as CSV."
        ) from None
    if options.encoding is None:
        table.notes.append("Text that is not UTF-8 was read as cp1252. If letters look wrong, set encoding.")
    return table


def _decode_string(text: str, encoding: str) -> str:
    raw_bytes = text.encode(_BYTE_PRESERVING_ENCODING)
    try:
        return raw_bytes.decode(encoding)
    except UnicodeDecodeError:
        return raw_bytes.decode("cp1252", "replace")


def _read_batches(
    read_batch: Callable[..., Any], decode: Callable[[str], str], file_format: str, spill_buffer: SpillBuffer
) -> Table:
    _, metadata = read_batch(metadataonly=True, **({"user_missing": True} if file_format == "sav" else {}))
    column_names = metadata.column_names
    limits.check_shape(metadata.number_rows or 0, len(column_names))
    column_buffers = {name: ColumnBuffer(spill_buffer) for name in column_names}
    batch_rows = BATCH_CELL_COUNT // max(len(column_names), 1)
    total_row_count = 0
    while column_names and total_row_count != metadata.number_rows:
        batch, _ = read_batch(row_offset=total_row_count, row_limit=batch_rows)
        batch_row_count = len(batch[column_names[0]])
        total_row_count += batch_row_count
        limits.check_shape(total_row_count, len(column_names))
        for name in column_names:
            if metadata.readstat_variable_types[name] == "string":
                texts = [decode(text) if isinstance(text, str) else None for text in batch.pop(name)]
                values = normalize_text_array(pa.array(texts, pa.string()))
            else:
                values = pa.array(batch.pop(name), from_pandas=True)
            column_buffers[name].append_values(values)
        if batch_row_count < batch_rows:
            break
    columns = []
    for name, column_buffer in column_buffers.items():
        labels = group_codes_by_label(
            {
                decode(code) if isinstance(code, str) else code: decode(str(label))
                for code, label in metadata.variable_value_labels.get(name, {}).items()
            }
        )
        missing_codes = tuple(
            decode(str(bounds["lo"]))
            if bounds["lo"] == bounds["hi"]
            else format_code_range(bounds["lo"], bounds["hi"])
            for bounds in metadata.missing_ranges.get(name, ())
        )
        column = Column(decode(name), column_buffer, labels=labels or None, missing_codes=missing_codes)
        if metadata.readstat_variable_types[name] != "string":
            column = _convert_temporal_column(column, metadata.original_variable_types[name], file_format)
        columns.append(column)
    return Table(columns)


def _convert_temporal_column(column: Column, display_format: str | None, file_format: str) -> Column:
    """Convert `column` to dates, timestamps or seconds if `display_format` is a temporal format."""
    is_date, is_datetime, is_duration = (
        pattern.fullmatch(display_format or "")
        for pattern in (_DATE_FORMAT_PATTERN, _DATETIME_FORMAT_PATTERN, _DURATION_FORMAT_PATTERN)
    )
    if not (is_date or is_datetime or is_duration):
        return column
    seconds = column.buffer.load_values().cast(pa.float64()).to_numpy(zero_copy_only=False)
    if is_date and file_format != "sav":
        seconds = seconds.clip(-1e9, 1e9) * _SECONDS_PER_DAY
    elif file_format == "dta":
        seconds = seconds / 1000
    if is_duration:
        return column.replace_values(pa.array(seconds, from_pandas=True), "Times were read as seconds.")
    epoch = np.datetime64("1582-10-14" if file_format == "sav" else "1960-01-01", "us")
    min_seconds, max_seconds = (_DATE_RANGE - epoch) / np.timedelta64(1, "s")
    is_valid = (seconds >= min_seconds) & (seconds < max_seconds)
    whole_seconds, fraction = np.divmod(np.where(is_valid, seconds, 0), 1)
    timestamps = epoch + whole_seconds.astype("m8[s]") + (fraction * 1e6).round().astype("m8[us]")
    values = pa.array(timestamps.astype("M8[D]") if is_date else timestamps, mask=~is_valid)
    if invalid_count := values.null_count - column.buffer.null_count:
        return column.replace_values(values, INVALID_DATES_NOTE.format(count=invalid_count))
    return column.replace_values(values)
