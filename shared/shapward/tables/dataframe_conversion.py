"""Conversion between pandas DataFrames and `Table` objects."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shapward.errors import TableError, format_names
from shapward.tables import limits
from shapward.tables.column_buffer import BATCH_CELL_COUNT, SpillBuffer
from shapward.tables.missing_codes import get_declared_codes
from shapward.tables.number_formats import mask_values
from shapward.tables.table import Column, Table


def normalize_array(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Convert `values` to one contiguous array of a type that this package supports, with null for NaN."""
    value_type = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if values.type != value_type:
        values = values.cast(value_type)
    if pa.types.is_decimal(value_type):
        # Casting through string rounds correctly and preserves all digits of long ids.
        values = values.cast(pa.string())
        with suppress(pa.ArrowInvalid):  # integers beyond int64 stay text
            values = values.cast(pa.int64() if value_type.scale == 0 else pa.float64())
    elif pa.types.is_null(value_type) or pa.types.is_float16(value_type):
        values = values.cast(pa.float64())
    elif isinstance(value_type, pa.BaseExtensionType) or pa.types.is_fixed_size_binary(value_type):
        values = pa.array([None if cell is None else str(cell) for cell in values.to_pylist()], pa.string())
    elif "string" in str(value_type) or "binary" in str(value_type):
        values = values.cast(pa.string())
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    return mask_values(values, pc.is_nan(values)) if pa.types.is_floating(values.type) else values


def from_frame(frame: pd.DataFrame, spill_buffer: SpillBuffer) -> Table:
    limits.check_shape(*frame.shape)
    column_names = pd.Index([str(name) for name in frame.columns])
    if column_names.has_duplicates:
        raise TableError(
            "The DataFrame has duplicate column names: "
            f"{format_names(column_names[column_names.duplicated()].unique())}."
        )
    resolved_columns, value_labels = set(frame.attrs.get("settled", ())), frame.attrs.get("value_labels", {})
    codes_by_column = get_declared_codes(frame)
    columns = [
        replace(
            _convert_series_to_column(name, series, spill_buffer),
            settled=str(name) in resolved_columns,
            labels=value_labels.get(name),
            missing_codes=tuple(codes_by_column.get(str(name), ())),
        )
        for name, series in pd.DataFrame(frame, copy=False).items()
    ]
    table = Table(columns, is_from_frame=True, is_sparse=bool(frame.attrs.get("sparse")))
    if frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame))):
        index_levels = (frame.index.get_level_values(level) for level in range(frame.index.nlevels))
        table.index = [
            _convert_series_to_column(level.name, pd.Series(level), spill_buffer) for level in index_levels
        ]
    if frame.attrs.get("id_column") in frame.columns:
        table.id_column = frame.attrs["id_column"]
    return table


def _convert_series_to_column(name: Any, series: pd.Series, spill_buffer: SpillBuffer) -> Column:
    if name is not None:
        name = int(name) if isinstance(name, int | np.integer) else str(name)
    if not isinstance(series.dtype, pd.CategoricalDtype):
        return Column(name, spill_buffer.create_column(_convert_series_to_array(series)))
    categories = _convert_series_to_array(pd.Series(series.cat.categories))
    if pa.types.is_temporal(categories.type):
        categories = categories.cast(pa.string())
    category_codes = series.cat.codes.to_numpy()
    values = categories.take(pa.array(category_codes, mask=category_codes < 0))
    return Column(
        name,
        spill_buffer.create_column(values),
        levels=categories.to_pylist(),
        ordered=bool(series.cat.ordered),
    )


def _convert_series_to_array(series: pd.Series) -> pa.Array:
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    try:
        values = pa.array(series, from_pandas=True)
        if not values.type.num_fields and not isinstance(values.type, pa.BaseExtensionType):
            return normalize_array(values)
    except (pa.ArrowException, OverflowError):
        pass
    # Convert mixed-type objects and unsupported types (intervals, lists) to strings.
    return pa.array([str(cell) for cell in series], pa.string(), mask=series.isna().to_numpy())


def to_frame(table: Table, row_count: int) -> pd.DataFrame:
    """Convert `table` to a DataFrame of `row_count` rows. Empties `table.columns` to release memory."""
    codes_by_column = {
        str(column.name): column.missing_codes for column in table.columns if column.missing_codes
    }
    attrs = {
        "id_column": table.id_column,
        "settled": [str(column.name) for column in table.columns if column.settled],
        "value_labels": {column.name: column.labels for column in table.columns if column.labels},
        "notes": table.notes,
        # JSON, because pandas deep-copies attrs in every operation.
        "missing_codes": codes_by_column and json.dumps(codes_by_column, ensure_ascii=False),
        "sparse": table.is_sparse,
    }
    arrays_by_name = {}
    while table.columns:
        column = table.columns.pop(0)
        arrays_by_name[column.name] = _convert_column_to_pandas(column)
    frame = _assemble_frame(arrays_by_name, row_count)
    if table.index:
        index_levels = [pd.Index(_convert_column_to_pandas(level), name=level.name) for level in table.index]
        frame.index = index_levels[0] if len(index_levels) == 1 else pd.MultiIndex.from_arrays(index_levels)
    frame.attrs = {key: value for key, value in attrs.items() if value}
    return frame


def _assemble_frame(arrays_by_name: dict[Any, Any], row_count: int) -> pd.DataFrame:
    """Build a DataFrame from `arrays_by_name`, consolidating the float64 columns if they are small.

    A single float block makes pandas faster, but building it temporarily doubles their memory use.
    """
    index, column_names = pd.RangeIndex(row_count), list(arrays_by_name)
    float_columns = [name for name in column_names if arrays_by_name[name].dtype == np.float64]
    if not float_columns or row_count * len(float_columns) > 4 * BATCH_CELL_COUNT:
        return pd.DataFrame(arrays_by_name, index, copy=False)
    float_block = pd.DataFrame(
        np.array([arrays_by_name.pop(name) for name in float_columns]).T, index, float_columns, copy=False
    )
    return (
        pd.concat([float_block, pd.DataFrame(arrays_by_name, index)], axis=1).reindex(
            columns=pd.Index(column_names)
        )
        if arrays_by_name
        else float_block
    )


def _convert_column_to_pandas(column: Column) -> Any:
    values = column.buffer.load_values()
    if column.levels is not None:
        codes = pc.index_in(values, pa.array(column.levels, values.type)).fill_null(-1)
        return pd.Categorical.from_codes(codes.to_numpy(), column.levels, ordered=column.ordered)
    if pa.types.is_boolean(values.type) and values.null_count:
        return pd.array(values.to_pandas(), dtype="boolean")
    if pa.types.is_integer(values.type) and values.null_count and (pc.max(values).as_py() or 0) > 2**53:
        values = values.cast(pa.string())  # conversion to float64 with NaN would lose digits
    if pa.types.is_floating(values.type) or pa.types.is_integer(values.type):
        return values.to_numpy(zero_copy_only=False, writable=True)
    return values.to_pandas().array
