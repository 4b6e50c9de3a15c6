"""Out-of-core storage of pairwise interaction values, partitioned into row blocks and pair chunks."""

import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shapward.array_types import FloatArray, IntArray
from shapward.execution.computation import ShardOutput

MAX_CHUNK_BYTES = 128 << 20
"""The memory limit for one chunk of pairs, over all rows."""


def compute_chunk_size(n_rows: int) -> int:
    return max(MAX_CHUNK_BYTES // (4 * n_rows), 1)


def split_into_chunks(pair_values: FloatArray, chunk_size: int) -> dict[str, FloatArray]:
    """Split `pair_values`, of shape (n_pairs, n_block_rows), into named arrays of `chunk_size` pairs."""
    return {
        _get_chunk_key(chunk_start): pair_values[chunk_start : chunk_start + chunk_size]
        for chunk_start in range(0, len(pair_values), chunk_size)
    }


@dataclass(frozen=True, eq=False)
class PairValues:
    pairs: IntArray  # (pairs, 2): sorted player indices with i < j
    n_rows: int
    chunk_size: int  # number of pairs per array
    blocks: Sequence[ShardOutput]  # outputs of `split_into_chunks`, in row order

    def iter_chunks(self) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield the pairs of each chunk and their float32 values, of shape (n_chunk_pairs, n_rows)."""
        for chunk_start in range(0, len(self.pairs), self.chunk_size):
            yield self.pairs[chunk_start : chunk_start + self.chunk_size], self._read_chunk(chunk_start)

    def get_pair_values(self, i: int, j: int) -> FloatArray:
        matching_indices = np.flatnonzero((self.pairs == sorted((i, j))).all(axis=1))
        if not len(matching_indices):
            return np.zeros(self.n_rows, np.float32)
        index_within_chunk = matching_indices[0] % self.chunk_size
        return self._read_chunk(matching_indices[0] - index_within_chunk)[index_within_chunk].copy()

    def write_archive(self, path: Path) -> None:
        """Write an npz archive to `path`, one chunk at a time. `path` may be this object's source file."""
        temporary_path = path.with_suffix(".partial")
        with zipfile.ZipFile(temporary_path, "w") as archive:

            def write_entry(entry_name: str, array: IntArray | FloatArray) -> None:
                with archive.open(f"{entry_name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)

            write_entry("pairs", self.pairs)
            write_entry("chunk", np.array(self.chunk_size))
            for chunk_start in range(0, len(self.pairs), self.chunk_size):
                write_entry(_get_chunk_key(chunk_start), self._read_chunk(chunk_start))
        temporary_path.replace(path)

    @staticmethod
    def read_archive(path: Path, n_rows: int) -> "PairValues":
        """Open the npz archive at `path`. The file stays open, and its chunks are read lazily."""
        archive = np.load(path, allow_pickle=False)
        return PairValues(archive["pairs"], n_rows, int(archive["chunk"]), [archive])

    def _read_chunk(self, chunk_start: int) -> FloatArray:
        if len(self.blocks) == 1:
            return self.blocks[0][_get_chunk_key(chunk_start)]
        values, row_offset = (
            np.empty((min(self.chunk_size, len(self.pairs) - chunk_start), self.n_rows), np.float32),
            0,
        )
        for block in self.blocks:
            block_values = block[_get_chunk_key(chunk_start)]
            values[:, row_offset : row_offset + block_values.shape[1]] = block_values
            row_offset += block_values.shape[1]
        return values


def _get_chunk_key(chunk_start: int) -> str:
    return f"values_{chunk_start}"
