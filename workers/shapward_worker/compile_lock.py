"""A cross-process lock: one worker compiles a kernel, and the others then load it from numba's cache."""

import fcntl
import threading
from pathlib import Path

from numba.core import event


class _CompileLockListener(event.Listener):
    """Extends numba's compiler lock, which also covers the cache lookup, across processes."""

    def __init__(self, path: Path) -> None:
        self._lock_file = path.open("w")
        self._thread_lock = threading.RLock()
        self._lock_depth = 0

    def on_start(self, _: event.Event) -> None:
        self._thread_lock.acquire()
        if not self._lock_depth:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        self._lock_depth += 1

    def on_end(self, _: event.Event) -> None:
        self._lock_depth -= 1
        if not self._lock_depth:
            fcntl.flock(self._lock_file, fcntl.LOCK_UN)
        self._thread_lock.release()


def install_compile_lock(lock_file: Path) -> None:
    event.register("numba:compiler_lock", _CompileLockListener(lock_file))
