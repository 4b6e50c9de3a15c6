"""In-process execution of a computation on a thread pool."""

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache, partial
from typing import IO, Any

import numba
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from shapward.errors import OptionError
from shapward.execution.computation import Computation, FinishedShards, ResultT, Shard, ShardOutput

ProgressCallback = Callable[[float], None]

MAX_IN_MEMORY_BYTES = 256 << 20
"""Shard outputs that exceed this total size are spilled to a temporary file."""


def run_computation(
    computation: Computation[ResultT], threads: int | None, progress: ProgressCallback | None
) -> ResultT:
    """Run all stages of `computation` and return the merged result.

    `threads` defaults to the number of cores. `progress` is called with the completed fraction.
    """
    if threads is None:
        threads = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    if not isinstance(threads, int) or threads < 1:
        raise OptionError(f"threads must be an integer of at least 1, got {threads!r}.")
    finished_shards: list[tuple[Shard, ShardOutput]] = []
    progress_fraction, output_store = 0.0, _OutputStore()

    def execute_shard(shard: Shard, load_finished_shards: Callable[[], FinishedShards]) -> ShardOutput:
        # Store in the worker thread: results that the main thread has not yet read would fill the memory.
        return output_store.store_output(computation.run_shard_with_inputs(shard, load_finished_shards))

    executor = ThreadPoolExecutor(threads)
    map_function = executor.map if threads > 1 and computation.thread_safe else map
    # The BLAS summation order depends on its thread count. Use one thread, as the service workers do.
    with _get_threadpool_controller(len(sys.modules)).limit(limits=1, user_api="blas"):
        try:
            while (stage := computation.plan_stage(finished_shards)).shards:
                progress_increment = max(stage.progress_fraction - progress_fraction, 0) / len(stage.shards)
                shard_outputs = map_function(
                    partial(execute_shard, load_finished_shards=finished_shards.copy().copy), stage.shards
                )
                for shard, shard_output in zip(stage.shards, shard_outputs, strict=True):
                    finished_shards.append((shard, shard_output))
                    progress_fraction += progress_increment
                    if progress:
                        progress(min(progress_fraction, 1.0))
        finally:
            executor.shutdown(cancel_futures=True)
        result = computation.merge_shards(finished_shards)
    if progress:
        progress(1.0)
    return result


@lru_cache(1)
def _get_threadpool_controller(n_modules: int) -> ThreadpoolController:
    """Return a cached controller. Library discovery is slow, so it reruns only when `n_modules` changes."""
    return ThreadpoolController()


class _OutputStore:
    """Shard output storage that spills to a single temporary file, to stay within the open file limit."""

    def __init__(self) -> None:
        self._total_bytes, self._lock = 0, threading.Lock()

    def store_output(self, arrays: ShardOutput) -> ShardOutput:
        with self._lock:
            self._total_bytes += sum(array.nbytes for array in arrays.values())
            if self._total_bytes <= MAX_IN_MEMORY_BYTES:
                return arrays
            file_offsets = {}
            for array_name, array in arrays.items():
                file_offsets[array_name] = self._spill_file.seek(0, os.SEEK_END)
                np.save(self._spill_file, array, allow_pickle=False)
            return _SpilledOutput(self, file_offsets)

    @cached_property
    def _spill_file(self) -> IO[bytes]:
        spill_file = tempfile.TemporaryFile()  # noqa: SIM115 - closed when the store is garbage-collected
        weakref.finalize(self, spill_file.close)
        return spill_file

    def read_array(self, file_offset: int) -> NDArray[Any]:
        with self._lock:
            self._spill_file.seek(file_offset)
            return np.load(self._spill_file, allow_pickle=False)


class _SpilledOutput(Mapping[str, NDArray[Any]]):
    def __init__(self, output_store: _OutputStore, file_offsets: dict[str, int]) -> None:
        self._output_store, self._file_offsets = output_store, file_offsets

    def __getitem__(self, array_name: str) -> NDArray[Any]:
        return self._output_store.read_array(self._file_offsets[array_name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_offsets)

    def __len__(self) -> int:
        return len(self._file_offsets)
