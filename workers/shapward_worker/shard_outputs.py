"""Read and write shard outputs in the file store, as npz files with pickling disabled."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapward.execution.computation import ShardOutput
from shapward_jobs.storage.base import Store

MAX_CACHED_BYTES = 64 << 20
"""The per-job limit on cached arrays. They are cached because each stage reads earlier outputs again."""
MAX_PREFETCH_BYTES = 1 << 20
"""An output up to this size is read completely on first access, since each S3 read costs a request."""


def save_arrays(store: Store, path: str, arrays: ShardOutput) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        temp_path = Path(temp_directory, "shard.npz")
        np.savez(temp_path, allow_pickle=False, **arrays)
        store.put_path(temp_path, path)


class ShardOutputCache:
    """The shard outputs of one job. They may total gigabytes, so arrays are loaded lazily."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.free_bytes = MAX_CACHED_BYTES
        self._arrays_by_path: dict[str, ShardOutput] = {}

    def get_arrays(self, path: str) -> ShardOutput:
        return self._arrays_by_path.setdefault(path, _StoredArrays(self, path))

    def clear_cache(self) -> None:
        self._arrays_by_path.clear()


class _StoredArrays(Mapping[str, NDArray[Any]]):
    def __init__(self, output_cache: ShardOutputCache, path: str) -> None:
        self._output_cache, self._path = output_cache, path
        self._cached_arrays: dict[str, NDArray[Any]] = {}

    def __getitem__(self, name: str) -> NDArray[Any]:
        # Accessing `_array_names` first prefetches a small output into the cache.
        if name in self._array_names and name in self._cached_arrays:
            return self._cached_arrays[name]
        with (
            self._output_cache.store.open_file(self._path) as file,
            np.load(file, allow_pickle=False) as arrays,
        ):
            return self._cache_array(name, arrays[name])

    def __contains__(self, name: object) -> bool:
        return name in self._array_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._array_names)

    def __len__(self) -> int:
        return len(self._array_names)

    @cached_property
    def _array_names(self) -> list[str]:
        # Close the file after each read: the shard count may exceed the limit on open file descriptors.
        with (
            self._output_cache.store.open_file(self._path) as file,
            np.load(file, allow_pickle=False) as arrays,
        ):
            if file.seek(0, os.SEEK_END) <= min(MAX_PREFETCH_BYTES, self._output_cache.free_bytes):
                for name, array in arrays.items():
                    self._cache_array(name, array)
            return list(arrays)

    def _cache_array(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if array.nbytes <= self._output_cache.free_bytes:
            self._output_cache.free_bytes -= array.nbytes
            self._cached_arrays[name] = array
        return array
