"""The audit log of changes and reads. It stores service-generated ids and names, never patient values."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import Connection, Select, insert, select

from shapward_jobs.database.engine import Record, acquire_advisory_lock
from shapward_jobs.database.schema import ANY_ID_REGEX, audit


@dataclass
class AuditLogEntry:
    """One row of the audit log. Its fields are set while a request is processed."""

    actor: str = "service"
    action: str = "internal"
    tenant: str | None = None
    status: int | None = None
    request_id: str | None = None
    address: str | None = None
    targets: list[str] = field(default_factory=list)
    timestamp: float = field(default_factory=time.time)
    is_written: bool = False

    def add_targets(self, *resource_ids: str) -> None:
        """Add `resource_ids` to `targets`. Malformed ids are skipped, since they are arbitrary user input."""
        self.targets += [
            resource_id
            for resource_id in resource_ids
            if ANY_ID_REGEX.fullmatch(resource_id) and resource_id not in self.targets
        ]

    def write_entry(self, connection: Connection) -> None:
        """Insert this entry in the transaction of `connection`, so it commits atomically with the change."""
        append_entries(connection, [self])
        self.is_written = True

    def to_log_fields(self) -> dict[str, Any]:
        field_names = ("tenant", "actor", "action", "targets", "status", "request_id", "address")
        return {name: getattr(self, name) for name in field_names}


def append_entries(connection: Connection, entries: Iterable[AuditLogEntry]) -> None:
    rows = [
        entry.to_log_fields() | {"at": entry.timestamp, "targets": " ".join(entry.targets)}
        for entry in entries
    ]
    # The lock makes ids commit in ascending order, so a reader that pages by the last id misses no entry.
    acquire_advisory_lock(connection, "\taudit")
    connection.execute(insert(audit), rows)


def build_audit_query(tenant: str | None, target_id: str | None) -> Select[Any]:
    """Return a query for the entries of `tenant` that contain `target_id`, if one is given.

    `tenant=None` selects all entries, including the rejected requests of unauthenticated clients.
    """
    query = select(audit)
    if tenant is not None:
        query = query.where(audit.c.tenant == tenant)
    return query.where(audit.c.targets.contains(target_id, autoescape=True)) if target_id else query


def convert_rows_to_dicts(rows: Sequence[Record]) -> list[dict[str, Any]]:
    return [row._asdict() | {"targets": row.targets.split()} for row in rows]
