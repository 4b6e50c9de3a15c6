"""The table reading pipeline: parse files, infer types, mask missing codes, detect id columns and join."""

import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa

from shapward.errors import LimitError, OptionError, TableError, format_names
from shapward.tables import limits, parquet_storage
from shapward.tables.column_buffer import SpillBuffer
from shapward.tables.dataframe_conversion import from_frame, to_frame
from shapward.tables.file_options import FileOptions, HeaderRows, TextOption, parse_file_options
from shapward.tables.formats.detection import read_file
from shapward.tables.id_columns import (
    IdColumns,
    find_id_column,
    find_join_key,
    is_row_number_header,
    parse_id_columns,
    to_id_array,
)
from shapward.tables.in_memory import InMemoryTable, convert_to_dataframe, is_record_list
from shapward.tables.join import JoinInput, join_tables, select_key_columns
from shapward.tables.missing_codes import MissingCodes, MissingCodeSpec, mask_missing_codes
from shapward.tables.read_report import JoinReport, TableReport, build_table_report
from shapward.tables.table import Column, RawTable, Table, is_text
from shapward.tables.type_inference import infer_table

TableSource: TypeAlias = str | PathLike[str] | InMemoryTable
_NamedSource = tuple[Path | pd.DataFrame, str]


def read_table(
    path: TableSource | Sequence[TableSource],
    *,
    id_columns: IdColumns = None,
    missing_codes: MissingCodes = None,
    sheet: TextOption = None,
    header_rows: HeaderRows = None,
    encoding: TextOption = None,
    separator: TextOption = None,
) -> pd.DataFrame:
    """Read a table, or join several tables on their ids.

    Parameters
    ----------
    path : path, in-memory table, or a list of them
        A CSV, TSV, xlsx, Parquet, JSON records, SPSS, Stata, SAS or npy file.
    id_columns : str, list or dict
        The id column, if it is not the first: a name, a name for each file, or {file: name}.
    missing_codes : list or dict
        Values that mean missing, as a list or as {column: list}, where "*" matches the other columns.
        An empty list declares that a suspected code is a real value.
    sheet : str
        The name of the workbook's sheet. Required if several sheets hold a table.
    header_rows : list of int
        The rows that hold the column names, counted from 1. An empty list means that there are none.
    encoding : str
        The text encoding, such as "cp1252". Detected by default.
    separator : str
        The column separator of a text file, such as ";" or "tab". Detected by default.
        Each of these four options applies to every file, or is a dict {file name: value}.

    Returns
    -------
    DataFrame of shape (n_rows, n_columns)
        The id is an ordinary column, named by `attrs["id_column"]`. `attrs["notes"]` lists what was
        skipped or excluded.

    Examples
    --------
    >>> import pandas as pd
    >>> table = read_table(pd.DataFrame({"id": ["p1", "p2"], "age": [61, -9]}), missing_codes=[-9])
    >>> table["age"].isna().tolist()
    [False, True]
    """
    file_options = {"sheet": sheet, "header_rows": header_rows, "encoding": encoding, "separator": separator}
    table, join_report = _read_sources(
        _normalize_sources(path), id_columns, missing_codes, file_options, SpillBuffer()
    )
    if join_report and (dropped_count := join_report.count_dropped_rows()):
        warnings.warn(
            f"The join left out {dropped_count:,} row(s), and kept {join_report.format_row_counts()}. There "
            f"are {join_report.n_unmatched} unmatched and {join_report.n_conflicting} conflicting id(s). See "
            "attrs['notes'] of the table, or shapward.tables.describe_table.",
            stacklevel=2,
        )
    return to_frame(table, table.row_count)


def describe_table(
    path: TableSource | Sequence[TableSource],
    *,
    id_columns: IdColumns = None,
    missing_codes: MissingCodes = None,
    sheet: TextOption = None,
    header_rows: HeaderRows = None,
    encoding: TextOption = None,
    separator: TextOption = None,
) -> TableReport:
    """Report how `read_table` parses each column, and which ids a join excludes.

    Parameters
    ----------
    path, id_columns, missing_codes, sheet, header_rows, encoding, separator
        As in `read_table`.

    Returns
    -------
    TableReport
        `columns` has an entry for each column.

    Examples
    --------
    >>> import pandas as pd
    >>> report = describe_table(pd.DataFrame({"id": ["p1", "p2"], "age": [61, 47]}))
    >>> [column.name for column in report.columns]
    ['id', 'age']
    """
    file_options = {"sheet": sheet, "header_rows": header_rows, "encoding": encoding, "separator": separator}
    return build_table_report(
        *_read_sources(_normalize_sources(path), id_columns, missing_codes, file_options, SpillBuffer())
    )


def store_table(
    files: Sequence[tuple[str | PathLike[str], str]],
    target: str | PathLike[str],
    *,
    id_columns: IdColumns = None,
    missing_codes: MissingCodes = None,
    **file_options: Any,
) -> TableReport:
    """Convert `files`, pairs of path and original name, into the Parquet file `target` for `load_table`.

    Only a few columns are in memory at a time. The others spill to a temporary file in `target`'s directory.
    """
    target = Path(target)
    with tempfile.TemporaryFile(dir=target.parent) as spill_file:
        named_sources: list[_NamedSource] = [(Path(path), name) for path, name in files]
        table, join_report = _read_sources(
            named_sources, id_columns, missing_codes, file_options, SpillBuffer(spill_file)
        )
        report = build_table_report(table, join_report)
        parquet_storage.write_table(table, target)
    return report


def _normalize_sources(sources: Any) -> list[_NamedSource]:
    named_sources: list[_NamedSource] = []
    is_source_list = isinstance(sources, list | tuple) and not is_record_list(sources)
    for source_number, source in enumerate(sources if is_source_list else [sources], 1):
        if isinstance(source, str | PathLike):
            named_sources.append((Path(source).expanduser(), Path(source).name))
        else:
            named_sources.append((convert_to_dataframe(source, "path"), f"table{source_number}"))
    return named_sources


def _read_sources(
    sources: Sequence[_NamedSource],
    id_columns: IdColumns,
    missing_codes: MissingCodes,
    file_options: dict[str, Any],
    spill_buffer: SpillBuffer,
) -> tuple[Table, JoinReport | None]:
    if not sources:
        raise TableError("The list of input files is empty. Pass at least one file path or DataFrame.")
    limits.check_limit(len(sources), limits.MAX_FILES, "files")
    file_names = [name for _, name in sources]
    code_spec, id_names_by_file, is_join = (
        MissingCodeSpec.from_option(missing_codes),
        parse_id_columns(id_columns, file_names),
        len(sources) > 1,
    )
    tables, cell_count = [], 0
    options_by_file = parse_file_options(file_options, file_names)
    for (source, file_name), id_names, options in zip(
        sources, id_names_by_file, options_by_file, strict=True
    ):
        try:
            tables.append(_read_source(source, options, id_names, code_spec, is_join, spill_buffer))
        except (TableError, LimitError) as error:
            raise type(error)(f"{file_name}: {error}") from None
        cell_count += tables[-1].row_count * len(tables[-1].columns)
        limits.check_limit(cell_count, limits.MAX_CELLS, "cells")
    _require_columns("missing_codes", list(code_spec.codes_by_column), tables)
    for candidate_names in id_names_by_file:
        _require_columns("id_columns", candidate_names, tables)
    if not is_join:
        return tables[0], None
    if not any(id_names_by_file):
        select_key_columns(file_names, tables)
    return join_tables(
        [
            JoinInput(file_name, table, _get_key_column(table))
            for file_name, table in zip(file_names, tables, strict=True)
        ]
    )


def _read_source(
    source: Path | pd.DataFrame,
    options: FileOptions,
    id_names: list[str],
    code_spec: MissingCodeSpec,
    is_join: bool,
    spill_buffer: SpillBuffer,
) -> Table:
    table = (
        from_frame(source, spill_buffer)
        if isinstance(source, pd.DataFrame)
        else read_file(source, spill_buffer, options)
    )
    if isinstance(table, RawTable):
        table = infer_table(table, id_names, code_spec)
    if not table.row_count:
        raise TableError("The table is empty: it has no rows of data.")
    if is_join and table.id_column is None and len(table.index) == 1:
        _promote_index_to_key(table)
    key_column = next(filter(None, map(table.get_column, id_names)), None) or table.get_column(
        table.id_column
    )
    if key_column is None and is_join:
        key_column = find_join_key(table)
    elif key_column is None and not table.is_from_frame:
        key_column = find_id_column(table)
    table.id_column = None if key_column is None else str(key_column.name)
    table.columns = [
        _finalize_column(column, column is key_column, code_spec, table.is_from_frame)
        for column in table.columns
    ]
    return table


def _promote_index_to_key(table: Table) -> None:
    """Make the index of `table` its id column, unless it is unnamed and numeric, as after row filtering."""
    index_level = table.index[0]
    name = index_level.name or "id"
    if (index_level.name is not None or is_text(index_level.buffer.type)) and table.get_column(
        str(name)
    ) is None:
        table.columns.insert(0, replace(index_level, name=name))
        table.id_column = str(name)


def _finalize_column(column: Column, is_key: bool, code_spec: MissingCodeSpec, is_from_frame: bool) -> Column:
    if pa.types.is_null(column.buffer.type):
        column = column.replace_values(pa.nulls(column.buffer.row_count, pa.float64()))
    elif is_key and not is_from_frame and (ids := to_id_array(column)) is not None:
        column = column.replace_values(ids)
    column = mask_missing_codes(
        column, code_spec.get_codes(column.name, is_id=is_key or is_row_number_header(column.name))
    )
    return replace(column, settled=True) if code_spec.is_resolved(column.name) else column


def _get_key_column(table: Table) -> Column:
    return next(column for column in table.columns if str(column.name) == table.id_column)


def _require_columns(option_name: str, requested_names: list[str], tables: list[Table]) -> None:
    available_names = (
        dict.fromkeys(str(column.name) for table in tables for column in table.columns)
        if requested_names
        else {}
    )
    if unknown_names := [name for name in requested_names if name not in available_names]:
        raise OptionError(
            f"{option_name} contains unknown columns: {format_names(unknown_names)}. Available columns: "
            f"{format_names(available_names)}."
        )
