"""Reader for npy files: a matrix, or an (n_rows, n_features, n_features) tensor of interaction values."""

import math
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa

from shapward.errors import TableError
from shapward.tables import limits
from shapward.tables.column_buffer import BATCH_CELL_COUNT, ColumnBuffer, SpillBuffer
from shapward.tables.table import Column, Table


def read_npy(path: Path, spill_buffer: SpillBuffer) -> Table:
    shape, dtype = (array := _open_memory_map(path)).shape, array.dtype
    if dtype.kind not in "biuf" or not (len(shape) in (1, 2) or (len(shape) == 3 and shape[1] == shape[2])):
        raise TableError(
            f"The array has shape {shape} and dtype {dtype}. Expected a numeric dtype and "
            "shape (n_rows, n_columns) or (n_rows, n_features, n_features)."
        )
    row_count, column_count = shape[0], math.prod(shape[1:])
    limits.check_shape(row_count, column_count)
    column_names: list[Any] = (
        [f"{i}:{j}" for i, j in np.ndindex(shape[1:])] if len(shape) == 3 else [*range(column_count)]
    )
    columns = [Column(name, ColumnBuffer(spill_buffer)) for name in column_names]
    native_dtype = np.float64 if dtype.kind == "f" and dtype.itemsize != 4 else dtype.newbyteorder("=")
    batch_rows = max(2 * BATCH_CELL_COUNT // max(column_count, 1), 512)
    for start in range(0, row_count if column_count else 0, batch_rows):
        # Remap the file for each batch, so that pages of earlier batches do not stay resident.
        block = _open_memory_map(path)[start : start + batch_rows].reshape(-1, column_count)
        for column, values in zip(columns, np.array(block.T, dtype=native_dtype, order="C"), strict=True):
            column.buffer.append_values(pa.array(values, from_pandas=True))
    return Table(columns)


def _open_memory_map(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OverflowError, SyntaxError, TokenError):
        raise TableError(
            "The npy file is corrupt or contains pickled Python objects, which are not supported. "
            "Save it with numpy.save(path, array.astype(float))."
        ) from None
