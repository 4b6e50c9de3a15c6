"""Writes audit entries for reads and rejected requests. A mutation writes its entry in its transaction."""

import asyncio
import time
from collections import Counter, deque
from contextlib import suppress
from typing import Any

from anyio import to_thread

from shapward_jobs.audit_log import AuditLogEntry, append_entries
from shapward_jobs.database.engine import Database

MAX_UNAUTHENTICATED_PER_MINUTE = 600
"""Limit per client address. Further unauthenticated requests are only logged, to bound database growth."""
MAX_PENDING_ENTRIES = 100_000
"""Entries buffered while the database is unavailable or full. Older entries remain only in the log."""


class AuditWriter:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._pending_entries: deque[AuditLogEntry] = deque(maxlen=MAX_PENDING_ENTRIES)
        self._write_lock = asyncio.Lock()
        self._is_failing = False
        self._current_minute, self._event_counts = 0, Counter[Any]()

    def __len__(self) -> int:
        return len(self._pending_entries)

    async def record_entry(self, entry: AuditLogEntry) -> None:
        """Buffer `entry`, and wait for its write unless it is a job poll or the last write failed."""
        is_poll = entry.action == "get_job" and entry.status == 200
        is_unauthenticated = entry.tenant is None or entry.status == 401
        if is_unauthenticated and self._count_event(entry.address) > MAX_UNAUTHENTICATED_PER_MINUTE:
            return
        if (is_poll or entry.status == 429) and self._count_event(
            (entry.actor, entry.status, *_get_deduplication_fields(entry))
        ) > 1:
            return
        self._pending_entries.append(entry)
        if not is_poll:
            await self.try_flush()

    async def try_flush(self) -> None:
        """Flush unless the last write failed. Never raises, so that reads still work on a full disk."""
        if not self._is_failing:
            with suppress(Exception):
                await self.flush_entries()

    async def flush_entries(self) -> None:
        """Write the buffered entries. Entries recorded during a write are batched into the next write."""
        async with self._write_lock:
            if not self._pending_entries:
                return
            batch, self._pending_entries = self._pending_entries, deque(maxlen=MAX_PENDING_ENTRIES)
            try:
                await to_thread.run_sync(self._write_entries, batch)
                self._is_failing = False
            except Exception:
                batch.extend(self._pending_entries)
                self._pending_entries, self._is_failing = batch, True
                raise

    def _write_entries(self, entries: deque[AuditLogEntry]) -> None:
        with self._database.begin_write(durable=False) as connection:
            append_entries(connection, entries)

    def _count_event(self, event_key: Any) -> int:
        """Increment and return the count of `event_key` in the current minute."""
        if (minute := int(time.time() // 60)) != self._current_minute:
            self._current_minute, self._event_counts = minute, Counter()
        self._event_counts[event_key] += 1
        return self._event_counts[event_key]


def _get_deduplication_fields(entry: AuditLogEntry) -> list[str]:
    return [entry.action] if entry.status == 429 else entry.targets
