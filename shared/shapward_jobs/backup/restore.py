"""Restore a backup into an empty service. Files and rows are written within one database transaction."""

import json
import shutil
import tempfile
import zipfile
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any

from sqlalchemy import Connection, Table, func, insert, literal, select, update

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
from shapward_jobs.database.schema import UNFINISHED_STATUSES, jobs, steps
from shapward_jobs.runtime.temp_directories import set_up_temp_directory
from shapward_jobs.storage.base import MARKER_PATH, Store

_INSERT_BATCH_SIZE = 1000
_NOT_EMPTY_MESSAGE = (
    "The {} is not empty; nothing was changed. Restore into a new data directory, or into an empty database "
    "and file store, before starting a gateway on them."
)


def restore_backup(backend: Backend, backup_path: Path) -> dict[str, int]:
    """Restore the archive at `backup_path` into `backend`, and return the row count of each table."""
    try:
        with zipfile.ZipFile(backup_path) as archive:
            return _restore_archive(backend, archive, _read_manifest(archive))
    except (zipfile.BadZipFile, EOFError, KeyError, json.JSONDecodeError):
        raise OptionError(
            f"{backup_path} is corrupt or is not a Shapward backup. Nothing was restored."
        ) from None


def _read_manifest(archive: zipfile.ZipFile) -> dict[str, Any]:
    manifest = json.loads(archive.read(MANIFEST_NAME))
    if manifest["format"] != FORMAT_VERSION:
        raise _build_version_error(manifest)
    for path in map(PurePosixPath, manifest["files"]):
        if path.is_absolute() or ".." in path.parts or len(path.parts) < 2:
            raise zipfile.BadZipFile
    return manifest


def _restore_archive(backend: Backend, archive: zipfile.ZipFile, manifest: dict[str, Any]) -> dict[str, int]:
    backend.initialize_storage()
    set_up_temp_directory(backend.settings.data_dir)
    # The migration lock blocks starting gateways and concurrent restores.
    with backend.database.begin_migration() as connection:
        if any(connection.execute(select(table).limit(1)).first() for table in BACKUP_TABLES):
            raise ServiceError(_NOT_EMPTY_MESSAGE.format("database"))
        if backend.store.list_paths("") != [MARKER_PATH]:
            raise ServiceError(_NOT_EMPTY_MESSAGE.format("file store"))
        if read_schema_revision(connection) != manifest["revision"]:
            raise _build_version_error(manifest)
        try:
            for path in manifest["files"]:
                _restore_file(backend.store, archive, path)
            row_counts = {table.name: _restore_table(connection, archive, table) for table in BACKUP_TABLES}
            _reset_unfinished_jobs(connection)
            AuditLogEntry("operator", "restore").write_entry(connection)
        except BaseException:
            for path in manifest["files"]:
                backend.store.remove_path(path)
            raise
    return row_counts


def _build_version_error(manifest: dict[str, Any]) -> ServiceError:
    return ServiceError(
        f"The backup from Shapward {manifest['release']} has an incompatible format or schema revision. "
        "Restore it with that release, and upgrade afterwards."
    )


def _restore_file(store: Store, archive: zipfile.ZipFile, path: str) -> None:
    with tempfile.TemporaryDirectory() as temp_directory:
        with (
            archive.open(FILES_PREFIX + path) as member,
            (temp_path := Path(temp_directory, "file")).open("wb") as output_file,
        ):
            shutil.copyfileobj(member, output_file, CHUNK_BYTES)
        store.put_path(temp_path, path)


def _restore_table(connection: Connection, archive: zipfile.ZipFile, table: Table) -> int:
    row_count = 0
    with archive.open(get_table_member_name(table.name)) as lines:
        while rows := [json.loads(line) for line in islice(lines, _INSERT_BATCH_SIZE)]:
            connection.execute(insert(table), rows)
            row_count += len(rows)
    # Unlike SQLite, PostgreSQL does not advance a sequence when explicit ids are inserted.
    if connection.dialect.name == "postgresql" and (column := table.autoincrement_column) is not None:
        sequence = func.pg_get_serial_sequence(table.name, column.name)
        connection.execute(select(func.setval(sequence, func.max(column))))
    return row_count


def _reset_unfinished_jobs(connection: Connection) -> None:
    unfinished_filter = jobs.c.status.in_(UNFINISHED_STATUSES)
    connection.execute(update(jobs).where(unfinished_filter).values(status="accepted", progress=0))
    first_steps = select(jobs.c.id, literal(0)).where(unfinished_filter)
    connection.execute(insert(steps).from_select(["job_id", "number"], first_steps))
