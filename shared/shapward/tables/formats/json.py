"""Reader for JSON: an array of records, JSON Lines, or a single object that contains the table."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa

from shapward.errors import TableError
from shapward.tables import limits
from shapward.tables.column_buffer import ColumnBuffer, SpillBuffer
from shapward.tables.formats.text_file import TextFile
from shapward.tables.number_formats import disambiguate_float_literal, normalize_text
from shapward.tables.table import RawTable

MAX_OBJECT_CHARACTERS = 64 * 2**20

_SEPARATOR_PATTERN = re.compile(r"[\s,]*")
# Keep numbers as strings, so that long ids lose no digits.
_DECODER = json.JSONDecoder(parse_float=disambiguate_float_literal, parse_int=str, parse_constant=str)
_NOT_RECORDS_MESSAGE = (
    'The JSON is not a table. Expected a list of records, such as [{"id": 1, "age": 63}, ...].'
)


def read_records(text_file: TextFile, spill_buffer: SpillBuffer) -> RawTable:
    column_buffers: dict[str, ColumnBuffer] = {}
    row_count = 0
    with text_file.open_text() as file:
        records = _iterate_records(file)
        while batch := list(islice(records, 2000)):
            if not all(isinstance(record, dict) for record in batch):
                raise TableError(_NOT_RECORDS_MESSAGE)
            column_names = dict.fromkeys(chain(column_buffers, chain.from_iterable(batch)))
            limits.check_shape(row_count + len(batch), len(column_names))
            for name in column_names:
                if name not in column_buffers:
                    column_buffers[name] = spill_buffer.create_column(pa.nulls(row_count, pa.string()))
                column_buffers[name].append_values(
                    pa.array([_format_value(record.get(name)) for record in batch], pa.string())
                )
            row_count += len(batch)
    if not column_buffers:
        raise TableError("The table is empty: the JSON contains no record with a key.")
    return RawTable([normalize_text(name) for name in column_buffers], list(column_buffers.values()))


def _format_value(value: Any) -> str | None:
    return (value or None) if value is None or isinstance(value, str) else json.dumps(value)


def _iterate_records(file: IO[str]) -> Iterator[Any]:
    values = _iterate_json_values(file)
    leading_values = list(islice(values, 2))
    if len(leading_values) == 1 and isinstance(leading_values[0], dict):
        return iter(_extract_records(leading_values[0]))
    return chain(leading_values, values)


def _iterate_json_values(file: IO[str]) -> Iterator[Any]:
    """Yield the elements of the top-level array in `file`, or its consecutive top-level values."""
    text = file.read(2**20).lstrip()
    is_in_array = text.startswith("[")
    offset = int(is_in_array)
    while True:
        offset = _SEPARATOR_PATTERN.match(text, offset).end()  # type: ignore[union-attr]
        if is_in_array and text.startswith("]", offset):
            text, offset, is_in_array = text[offset + 1 :], 0, False
            continue
        try:
            value, offset = _DECODER.raw_decode(text, offset)
        except RecursionError:
            raise TableError(_NOT_RECORDS_MESSAGE) from None
        except json.JSONDecodeError as error:
            text, offset = text[offset:], 0
            limits.check_limit(
                len(text), MAX_OBJECT_CHARACTERS, "characters in one JSON object", _NOT_RECORDS_MESSAGE
            )
            if next_chunk := file.read(max(len(text), 2**20)):
                text += next_chunk
            elif text or is_in_array:
                raise TableError(
                    f"The JSON is malformed or truncated ({error.msg}) near {text[:60]!r}."
                ) from None
            else:
                return
        else:
            yield value


def _extract_records(document: dict[str, Any]) -> list[Any]:
    """Return the records in `document`: `{"data": [records]}`, or a pandas `to_json` orientation."""
    members = list(document.values())
    if "learner" in document:
        raise TableError("The file is an XGBoost model, not a table.")
    if not any(isinstance(member, list | dict) for member in members):
        return [document]
    record_lists = [
        member
        for member in members
        if isinstance(member, list) and member and all(isinstance(row, dict) for row in member)
    ]
    if len(record_lists) == 1:
        return record_lists[0]
    try:
        if {"columns", "data"} <= document.keys():
            return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
        if all(isinstance(member, list) for member in members):
            return [dict(zip(document, row, strict=True)) for row in zip(*members, strict=True)]
        if all(isinstance(member, dict) and member.keys() == members[0].keys() for member in members):
            return [
                {"": key, **{name: column_values[key] for name, column_values in document.items()}}
                for key in members[0]
            ]
    except (TypeError, ValueError):
        pass
    raise TableError(_NOT_RECORDS_MESSAGE)
