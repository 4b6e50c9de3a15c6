"""Crash-safe file deletion: paths are recorded in `garbage` in the transaction that changes their rows."""

import errno
from collections.abc import Sequence

from sqlalchemy import Connection, delete, insert, select

from shapward_jobs.backend import Backend
from shapward_jobs.database.schema import DatabaseTime, garbage
from shapward_jobs.storage.base import StoreError
from shapward_jobs.store_consistency import check_store_matches_database


def schedule_deletion(connection: Connection, path: str, delay_seconds: float = 0) -> None:
    connection.execute(insert(garbage).values(path=path, due_at=DatabaseTime() + delay_seconds))


def cancel_deletion(connection: Connection, path: str) -> None:
    """Cancel the scheduled deletion of `path`. Raise StoreError if it is already due and may have started."""
    if not connection.execute(
        delete(garbage).where(garbage.c.path == path, garbage.c.due_at > DatabaseTime())
    ).rowcount:
        raise StoreError(f"writing {path} timed out")


def collect_garbage(backend: Backend, resource_ids: Sequence[str] | None = None) -> None:
    """Delete the paths that are due, restricted to those of `resource_ids` if it is not None.

    An OSError for one path is raised after the remaining paths are processed; a StoreError immediately.
    """
    deletion_error = None
    due_entries = backend.database.fetch_rows(select(garbage).where(garbage.c.due_at <= DatabaseTime()))
    if resource_ids is not None:
        due_entries = [
            entry for entry in due_entries if any(resource_id in entry.path for resource_id in resource_ids)
        ]
    elif due_entries:
        # With a misconfigured store, the deletions would have no effect but be recorded as complete.
        check_store_matches_database(backend)
    for entry in due_entries:
        try:
            backend.store.remove_path(entry.path)
        except StoreError:
            raise
        except OSError as error:
            # ENOTEMPTY indicates a concurrent write to the directory. The entry remains for the next run.
            deletion_error = deletion_error if error.errno == errno.ENOTEMPTY else error
            continue
        with backend.database.begin_write(durable=False) as connection:
            connection.execute(delete(garbage).where(garbage.c.id == entry.id, garbage.c.path == entry.path))
    if deletion_error:
        raise deletion_error
