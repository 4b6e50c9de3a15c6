"""Create a backup while the service is running.

All rows are read from one database snapshot. Files are written before their row is inserted and removed after
it is deleted, so a copied file is complete if its row existed both before and after the copy.
"""

import json
import os
import shutil
import tempfile
import zipfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, NamedTuple

from sqlalchemy import Connection, null, select

from shapward.errors import OptionError, ServiceError
from shapward_jobs.audit_log import AuditLogEntry
from shapward_jobs.backend import Backend
from shapward_jobs.backup.archive_format import (
    BACKUP_TABLES,
    CHUNK_BYTES,
    FILES_PREFIX,
    FORMAT_VERSION,
    MANIFEST_NAME,
    get_table_member_name,
    read_schema_revision,
)
from shapward_jobs.job_spec import RELEASE_VERSION
from shapward_jobs.storage.base import MARKER_PATH
from shapward_jobs.storage.encryption import get_data_key_path


class _StoreReference(NamedTuple):
    """The store files that a row references: the data key of `id`, and the file or directory at `path`."""

    id: str
    path: str | None
    size_bytes: int | None


def create_backup(backend: Backend, output_path: Path) -> dict[str, int]:
    """Write a backup to `output_path` atomically with mode 0o600, and return the row count of each table."""
    if output_path.exists():
        raise OptionError(
            f"The backup file {output_path} already exists. Specify a path that does not exist."
        )
    # Do not call `initialize_storage`: it would migrate the database before the backup.
    if not backend.store.list_paths(MARKER_PATH):
        raise OptionError(
            "The file store is not initialized. Set --data-dir or SHAPWARD_STORE_URL to the service's value."
        )
    # A full disk prevents the audit entry, but must not prevent the backup.
    with suppress(OSError), backend.database.begin_write() as connection:
        AuditLogEntry("operator", "backup").write_entry(connection)
    file_descriptor, partial_path = tempfile.mkstemp(".partial", f"{output_path.name}.", output_path.parent)
    try:
        with os.fdopen(file_descriptor, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                row_counts = _BackupWriter(backend, archive).write_archive()
            file.flush()
            os.fsync(file_descriptor)
        Path(partial_path).rename(output_path)
    finally:
        Path(partial_path).unlink(missing_ok=True)
    return row_counts


class _BackupWriter:
    def __init__(self, backend: Backend, archive: zipfile.ZipFile) -> None:
        self._database, self._store, self._archive = backend.database, backend.store, archive
        self._paths_by_reference: dict[_StoreReference, list[str]] = {}
        self._archived_paths: set[str] = set()

    def write_archive(self) -> dict[str, int]:
        # Copy most files before the snapshot, to keep its transaction short.
        self._copy_references(self._read_current_references())
        while True:
            with self._database.begin_snapshot() as connection:
                references = _query_references(connection)
                if self._copy_references(references):
                    return self._write_tables_and_manifest(connection, references)

    def _read_current_references(self) -> set[_StoreReference]:
        with self._database.begin_snapshot() as connection:
            return _query_references(connection)

    def _copy_references(self, references: set[_StoreReference]) -> bool:
        """Copy the files of `references`. Return False if one of their rows was deleted during the copy."""
        copied_paths = {
            reference: self._copy_files(reference)
            for reference in references - self._paths_by_reference.keys()
        }
        for reference in copied_paths.keys() & self._read_current_references():
            if not copied_paths[reference]:
                raise ServiceError(
                    f"The file store is missing files of {reference.id}. "
                    "Restore the files or delete that resource, then retry the backup."
                )
            self._paths_by_reference[reference] = copied_paths[reference]
        return references <= self._paths_by_reference.keys()

    def _copy_files(self, reference: _StoreReference) -> list[str]:
        """Copy the files of `reference` and return their paths, or [] if any is missing or truncated."""
        content_paths = self._store.list_paths(reference.path) if reference.path else []
        paths = [get_data_key_path(reference.id), *content_paths]
        try:
            for path in set(paths) - self._archived_paths:
                with (
                    self._store.open_file(path) as source_file,
                    self._open_member(FILES_PREFIX + path) as member_file,
                ):
                    shutil.copyfileobj(source_file, member_file, CHUNK_BYTES)
                self._archived_paths.add(path)
        except FileNotFoundError:
            return []
        copied_bytes = sum(self._archive.getinfo(FILES_PREFIX + path).file_size for path in content_paths)
        return paths if copied_bytes >= (reference.size_bytes or 0) else []

    def _write_tables_and_manifest(
        self, connection: Connection, references: set[_StoreReference]
    ) -> dict[str, int]:
        row_counts = dict.fromkeys((table.name for table in BACKUP_TABLES), 0)
        for table in BACKUP_TABLES:
            with self._open_member(get_table_member_name(table.name)) as member:
                for row in connection.execute(select(table).execution_options(yield_per=1000)):
                    member.write(json.dumps(row._asdict()).encode() + b"\n")
                    row_counts[table.name] += 1
        manifest = {
            "format": FORMAT_VERSION,
            "release": RELEASE_VERSION,
            "revision": read_schema_revision(connection),
            "taken_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "files": sorted(path for reference in references for path in self._paths_by_reference[reference]),
        }
        self._archive.writestr(MANIFEST_NAME, json.dumps(manifest, indent=1))
        return row_counts

    def _open_member(self, member_name: str) -> IO[bytes]:
        return self._archive.open(member_name, "w", force_zip64=True)


def _query_references(connection: Connection) -> set[_StoreReference]:
    queries = (
        select(table.c.id, table.c.get("path", null()), table.c.get("size", null()))
        for table in BACKUP_TABLES
        if "sealed" in table.c
    )
    return {_StoreReference(*row) for query in queries for row in connection.execute(query)}
