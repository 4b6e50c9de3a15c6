"""Conversion of every supported in-memory table type to a pandas DataFrame."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shapward.errors import TableError
from shapward.tables import limits


class ArrowStream(Protocol):
    """A table that implements the Arrow PyCapsule interface, as those of polars, pyarrow and DuckDB do."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


class SparseMatrix(Protocol):
    """A SciPy sparse matrix or array."""

    def tocsr(self) -> Any: ...


InMemoryTable: TypeAlias = (
    pd.DataFrame
    | pd.Series
    | np.ndarray
    | ArrowStream
    | SparseMatrix
    | Mapping[Any, Any]
    | Sequence[Mapping[Any, Any]]
)


def convert_to_dataframe(table: Any, table_name: str) -> pd.DataFrame:
    """Convert an `InMemoryTable` to a DataFrame. Errors name it `table_name`.

    A Series or a dict of scalars is one row. The absent entries of a sparse matrix become zeros, and the
    result has `attrs["sparse"] = True`.
    """
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, pd.Series):
        frame = pd.DataFrame([table.tolist()], None if table.name is None else [table.name], table.index)
        frame.attrs = table.attrs
        return frame
    if isinstance(table, np.ndarray) and (table.ndim == 2 or table.dtype.names):
        return pd.DataFrame(table)
    if hasattr(table, "tocsr") and table.ndim == 2:
        limits.check_shape(*table.shape)
        frame = pd.DataFrame(table.toarray(), copy=False)
        frame.attrs["sparse"] = True
        return frame
    try:
        if is_record(table) or is_record_list(table):
            return pd.DataFrame([dict(record) for record in ([table] if is_record(table) else table)])
        if isinstance(table, Mapping):
            return pd.DataFrame(dict(table))
        if hasattr(table, "__arrow_c_stream__"):
            return _convert_arrow_table(pa.table(table))
    except (ValueError, TypeError, pa.ArrowException) as error:
        raise TableError(
            f"Cannot convert {table_name} ({_get_type_name(table)}) to a table: {error}"
        ) from None
    raise TableError(
        f"{table_name} must be a DataFrame (pandas, polars or Arrow), a 2-D array, a sparse matrix, a path, "
        f"or one row as a dict or a Series, got {_get_type_name(table)}."
    )


def is_record(value: Any) -> bool:
    """Return whether `value` is one row: a mapping from column names to scalars."""
    return isinstance(value, Mapping) and not any(map(pd.api.types.is_list_like, value.values()))


def is_record_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_record, value))


def _convert_arrow_table(table: pa.Table) -> pd.DataFrame:
    """Convert `table`, keeping booleans and long integers that have nulls."""
    frame = table.to_pandas(date_as_object=False)
    for name, values in zip(table.column_names, table.columns, strict=True):
        if not values.null_count or name not in frame.columns or not frame.columns.is_unique:
            continue
        if pa.types.is_null(values.type):
            frame[name] = np.nan
        elif pa.types.is_boolean(values.type):
            frame[name] = frame[name].astype("boolean")
        elif pa.types.is_integer(values.type) and (pc.max(values).as_py() or 0) > 2**53:
            frame[name] = pd.array(values.to_pylist())
    return frame


def _get_type_name(value: Any) -> str:
    package_name = type(value).__module__.partition(".")[0]
    return f"{package_name}.{type(value).__name__}".removeprefix("builtins.")
