"""Batches concurrent database lookups: keys requested during one query are fetched together in the next."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from typing import Generic, TypeVar

from anyio import to_thread

from shapward_jobs.database.engine import Database, Record

KeyT = TypeVar("KeyT")


class BatchLoader(Generic[KeyT]):
    """Loads rows by key in batches, without caching: each row is read after it was requested."""

    def __init__(
        self,
        database: Database,
        fetch_rows: Callable[[Database, Collection[KeyT]], Mapping[KeyT, Record | None]],
    ) -> None:
        self._database, self._fetch_rows = database, fetch_rows
        self._pending_keys: set[KeyT] = set()
        self._next_batch: asyncio.Task[Mapping[KeyT, Record | None]] | None = None
        self._query_lock = asyncio.Lock()

    async def load_row(self, key: KeyT) -> Record | None:
        self._pending_keys.add(key)
        self._next_batch = self._next_batch or asyncio.create_task(self._fetch_batch())
        return (await asyncio.shield(self._next_batch)).get(key)

    async def _fetch_batch(self) -> Mapping[KeyT, Record | None]:
        async with self._query_lock:
            batch_keys, self._pending_keys, self._next_batch = self._pending_keys, set(), None
            return await to_thread.run_sync(self._fetch_rows, self._database, batch_keys)
