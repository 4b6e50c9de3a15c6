"""Chunked column buffers that can spill to disk while a table is read.

Files are row-oriented, but type inference, validation and joins need complete columns. Readers therefore
append chunks to one buffer per column, and later stages load one column at a time.
"""

import os
from typing import IO, NamedTuple

import pyarrow as pa

from shapward.tables import limits

BATCH_CELL_COUNT = 4_000_000
"""The target number of cells that a reader or writer keeps in memory per batch."""
_MAX_CHUNK_ROWS = 16_384
_MAX_IN_MEMORY_BYTES = 16 * 2**20


class _SpilledChunk(NamedTuple):
    offset: int
    byte_count: int
    type: pa.DataType


class SpillBuffer:
    """Stores chunks in memory. With a `spill_file`, chunks beyond `_MAX_IN_MEMORY_BYTES` go to disk."""

    def __init__(self, spill_file: IO[bytes] | None = None) -> None:
        self._spill_file = spill_file
        self._total_bytes = 0

    def create_column(self, values: pa.Array) -> "ColumnBuffer":
        column_buffer = ColumnBuffer(self)
        column_buffer.append_values(values)
        return column_buffer

    def store_chunk(self, chunk: pa.Array, byte_count: int) -> pa.Array | _SpilledChunk:
        self._total_bytes += byte_count
        if self._spill_file is None or self._total_bytes <= _MAX_IN_MEMORY_BYTES:
            return chunk
        offset = self._spill_file.seek(0, os.SEEK_END)
        bytes_written = self._spill_file.write(pa.record_batch([chunk], names=[""]).serialize())
        return _SpilledChunk(offset, bytes_written, chunk.type)

    def load_chunk(self, chunk: pa.Array | _SpilledChunk) -> pa.Array:
        if not isinstance(chunk, _SpilledChunk):
            return chunk
        assert self._spill_file is not None
        self._spill_file.seek(chunk.offset)
        serialized_batch = pa.py_buffer(self._spill_file.read(chunk.byte_count))
        return pa.ipc.read_record_batch(serialized_batch, pa.schema([("", chunk.type)])).column(0)


class ColumnBuffer:
    """The values of one column, stored as chunks in a `SpillBuffer`."""

    def __init__(self, spill_buffer: SpillBuffer) -> None:
        self.spill_buffer = spill_buffer
        self.type: pa.DataType = pa.null()
        self.row_count = 0
        self.null_count = 0
        self._byte_count = 0
        self._chunks: list[tuple[int, int, pa.Array | _SpilledChunk]] = []

    def append_values(self, values: pa.Array) -> None:
        byte_count, row_count = values.nbytes, len(values)
        self._byte_count += byte_count
        limits.check_limit(self._byte_count, limits.MAX_COLUMN_BYTES, "bytes in one column")
        if not pa.types.is_null(values.type):
            self.type = values.type
        for start in range(0, row_count, _MAX_CHUNK_ROWS):
            chunk = values if row_count <= _MAX_CHUNK_ROWS else values.slice(start, _MAX_CHUNK_ROWS)
            stored_chunk = self.spill_buffer.store_chunk(chunk, byte_count * len(chunk) // row_count)
            self._chunks.append((self.row_count, self.row_count + len(chunk), stored_chunk))
            self.row_count += len(chunk)
        self.null_count += values.null_count

    def load_values(self, start: int = 0, stop: int | None = None) -> pa.Array:
        stop = self.row_count if stop is None else stop
        arrays = []
        for chunk_start, chunk_stop, chunk in self._chunks:
            if chunk_start < stop and chunk_stop > start:
                array = self.spill_buffer.load_chunk(chunk)
                if start > chunk_start or stop < chunk_stop:
                    array = array.slice(max(start - chunk_start, 0), stop - max(start, chunk_start))
                arrays.append(array if array.type == self.type else array.cast(self.type))
        if len(arrays) == 1:
            return arrays[0]
        return pa.concat_arrays(arrays) if arrays else pa.array([], self.type)
