"""The LRU cache's entry limit, memory limit and thread safety."""

import functools
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from shapward_jobs.runtime import cache as cache_module
from shapward_jobs.runtime.cache import LruCache


def test_hits_and_misses_match_the_standard_library():
    cache, actual_loads, expected_loads = LruCache(3), [], []
    reference = functools.lru_cache(3)(expected_loads.append)
    for key in random.Random(0).choices(range(6), k=300):
        cache.get_or_load(key, functools.partial(actual_loads.append, key))
        reference(key)
    assert actual_loads == expected_loads


def test_memory_limit_evicts_before_loading_until_usage_is_within_the_limit(monkeypatch):
    class Value:
        def __init__(self):
            self.reference_cycle = self
            allocated_values.add(self)

    allocated_values, cache = weakref.WeakSet(), LruCache(10, max_memory_mb=250)
    monkeypatch.setattr(cache_module, "get_memory_mb", lambda _: 100 * len(allocated_values))
    for key in "abcad":
        cache.get_or_load(key, Value)
    assert list(cache.copy_entries()) == ["c", "a", "d"]
    cache.evict_until_key_fits("c")
    assert list(cache.copy_entries()) == ["c", "d"]


def test_requested_entry_is_cached_above_the_memory_limit():
    cache = LruCache(10, max_memory_mb=1)
    for key in "ab":
        cache.get_or_load(key, key.upper)
    cache.evict_until_key_fits("b")
    assert cache.copy_entries() == {"b": "B"}


def test_on_evict_receives_each_evicted_value():
    evicted_values = []
    cache = LruCache(2, on_evict=evicted_values.append)
    for key in "abc":
        cache.get_or_load(key, key.upper)
    cache.evict_keys(["c", "unknown"])
    assert (evicted_values, cache.copy_entries()) == (["A", "C"], {"b": "B"})


def test_failed_load_is_not_cached():
    cache = LruCache(2)
    with pytest.raises(ZeroDivisionError):
        cache.get_or_load("a", lambda: 1 / 0)
    assert "a" not in cache


def test_loads_run_concurrently_and_respect_the_entry_limit():
    cache, barrier = LruCache(2), threading.Barrier(4, timeout=60)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: cache.get_or_load(key, barrier.wait), range(4)))
    assert len(cache.copy_entries()) == 2
