"""The options that resolve what a table file leaves ambiguous."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from shapward.errors import OptionError, format_names
from shapward.tables.missing_codes import parse_form_option

TextOption: TypeAlias = str | Sequence[str | None] | Mapping[str, str] | None
HeaderRows: TypeAlias = int | str | Sequence[int] | Mapping[str, int | Sequence[int]] | None

_MAX_HEADER_ROW = 10_000
_SEPARATOR_BY_NAME = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class FileOptions:
    """The options of one file. None selects detection. A format ignores the options that it does not have."""

    sheet: str | None = None
    header_rows: tuple[int, ...] | None = None
    encoding: str | None = None
    separator: str | None = None


def parse_file_options(options: Mapping[str, Any], file_names: Sequence[str]) -> list[FileOptions]:
    """Validate `options`, keyed by field of `FileOptions`, and return the options of each of `file_names`."""
    values_by_file: list[dict[str, Any]] = [{} for _ in file_names]
    for name, option in options.items():
        for values, value in zip(values_by_file, _split_by_file(name, option, file_names), strict=True):
            if value is not None and value != "":
                values[name] = _PARSER_BY_OPTION[name](value)
    return [FileOptions(**values) for values in values_by_file]


def _split_by_file(name: str, option: Any, file_names: Sequence[str]) -> Sequence[Any]:
    if isinstance(option, str) and option.startswith(("{", "[")):
        option = parse_form_option(option, name)
    if isinstance(option, Mapping):
        value_by_file = {str(key).replace("\\", "/").rpartition("/")[2]: option[key] for key in option}
        if unknown_files := [file_name for file_name in value_by_file if file_name not in file_names]:
            raise OptionError(
                f"{name} contains unknown files: {format_names(unknown_files)}. Available files: "
                f"{format_names(file_names)}."
            )
        return [value_by_file.get(file_name) for file_name in file_names]
    if name == "header_rows" or not isinstance(option, list | tuple):
        return [option] * len(file_names)
    if len(option) != len(file_names):
        raise OptionError(f"{name} has {len(option)} entries for {len(file_names)} file(s).")
    return option


def _parse_header_rows(value: Any) -> tuple[int, ...]:
    row_numbers = value if isinstance(value, list | tuple | range) else str(value).split(",")
    texts = [str(row_number).strip() for row_number in row_numbers]
    if not all(text.isdecimal() and len(text) < 9 and 1 <= int(text) <= _MAX_HEADER_ROW for text in texts):
        raise OptionError(
            f"header_rows must list row numbers from 1 to {_MAX_HEADER_ROW:,}, such as [1, 2], or be [] for "
            f"a file without column names, got {value!r:.60}."
        )
    return tuple(sorted(set(map(int, texts))))


def _parse_encoding(value: Any) -> str:
    try:
        "".encode(value)  # unlike codecs.lookup, this rejects binary codecs such as zlib
    except (LookupError, TypeError, ValueError):
        raise OptionError(
            f"encoding must name a text encoding, such as 'utf-8' or 'cp1252', got {value!r:.60}."
        ) from None
    return codecs.lookup(value).name


def _parse_separator(value: Any) -> str:
    separator = _SEPARATOR_BY_NAME.get(str(value), str(value))
    if len(separator) != 1 or not separator.isascii() or separator.isalnum() or separator in '"\r\n\0':
        raise OptionError(f"separator must be one character, such as ';', or 'tab', got {value!r:.60}.")
    return separator


_PARSER_BY_OPTION: dict[str, Callable[[Any], Any]] = {
    "sheet": str,
    "header_rows": _parse_header_rows,
    "encoding": _parse_encoding,
    "separator": _parse_separator,
}
