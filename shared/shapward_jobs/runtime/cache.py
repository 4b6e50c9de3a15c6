"""A least-recently-used cache, bounded by its entry count and by the memory of the process."""

import gc
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from shapward_jobs.runtime.processes import get_memory_mb

Key = TypeVar("Key")
Value = TypeVar("Value")


class LruCache(Generic[Key, Value]):
    """Thread-safe. Loading holds no lock, so concurrent misses on one key may each load it.

    `max_memory_mb` limits the resident memory of the whole process, because models allocate native memory
    that Python cannot measure per entry. The requested entry is cached even above that limit.
    `on_evict` is called with each evicted value.
    """

    def __init__(
        self,
        max_entries: int,
        max_memory_mb: float | None = None,
        on_evict: Callable[[Value], object] = lambda _: None,
    ) -> None:
        self._max_entries, self._max_memory_mb, self._on_evict = max_entries, max_memory_mb, on_evict
        self._entries: OrderedDict[Key, Value] = OrderedDict()  # least recently used first
        self._lock = threading.RLock()

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def copy_entries(self) -> dict[Key, Value]:
        """Return the entries, least recently used first, without marking them as used."""
        with self._lock:
            return dict(self._entries)

    def get_or_load(self, key: Key, load_value: Callable[[], Value]) -> Value:
        """Return the value of `key`. On a miss, evict before `load()` is called, to limit peak memory."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
            self.evict_until_key_fits(key)
        value = load_value()
        with self._lock:
            self._entries[key] = value
            # Other threads may have filled the cache during `load()`.
            if len(self._entries) > self._max_entries:
                self.evict_keys([next(iter(self._entries))])
        return value

    def evict_until_key_fits(self, key: Key) -> None:
        """Evict other entries, least recently used first, until `key` fits within both limits."""
        with self._lock:
            while (other_entry_count := len(self._entries) - (key in self._entries)) and (
                other_entry_count >= self._max_entries or self.exceeds_memory_limit()
            ):
                self.evict_keys([next(cached_key for cached_key in self._entries if cached_key != key)])

    def evict_keys(self, keys: Iterable[Key]) -> None:
        """Remove the entries of `keys`. Keys that are not cached are ignored."""
        with self._lock:
            for key in keys:
                if key in self._entries:
                    self._on_evict(self._entries.pop(key))
                    if self.exceeds_memory_limit():
                        gc.collect()  # The evicted value may be part of a reference cycle.

    def exceeds_memory_limit(self) -> bool:
        return self._max_memory_mb is not None and get_memory_mb(os.getpid()) > self._max_memory_mb
