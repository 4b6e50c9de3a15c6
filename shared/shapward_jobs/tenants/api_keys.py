"""API keys. They have 256 random bits, so SHA-256 protects them as well as a slow password hash."""

import hashlib
import secrets
from collections.abc import Collection, Sequence
from typing import Literal, get_args

from sqlalchemy import ColumnElement, Connection, func, insert, select, true, update

from shapward.errors import OptionError
from shapward_jobs.audit_log import AuditLogEntry
from shapward_jobs.database.engine import Database, Record
from shapward_jobs.database.schema import ANY_ID_REGEX, DatabaseTime, generate_id, keys
from shapward_jobs.errors import NotFoundError

Scope = Literal["read", "write", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
"""Each scope includes the permissions of the preceding scopes."""

API_KEY_PREFIX = "shapward_"


def is_valid_name(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= 100 and text.isprintable() and text == text.strip()


def create_key(
    connection: Connection,
    tenant: str,
    scope: str = "write",
    name: str = "",
    audit_entry: AuditLogEntry | None = None,
) -> str:
    if not (is_valid_name(tenant) and (not name or is_valid_name(name))):
        raise OptionError(
            "tenant and name must have 1 to 100 printable characters, without leading or trailing spaces."
        )
    if scope not in SCOPES:
        raise OptionError(f"scope must be 'read', 'write' or 'admin', got {scope!r}.")
    key_id, key = generate_id("key"), API_KEY_PREFIX + secrets.token_hex(32)
    row = {"id": key_id, "digest": compute_digest(key), "tenant": tenant, "name": name, "scope": scope}
    connection.execute(insert(keys).values(**row, created_at=DatabaseTime()))
    _write_audit_entry(connection, audit_entry or AuditLogEntry(action="create_key"), tenant, key_id)
    return key


def revoke_key(connection: Connection, key_id: str, tenant: str | None, audit_entry: AuditLogEntry) -> None:
    """Revoke the key `key_id`. Its row is retained, so that actors in the audit log can be identified."""
    revoke_statement = update(keys).where(keys.c.id == key_id, _build_tenant_filter(tenant))
    revoke_statement = revoke_statement.values(revoked_at=func.coalesce(keys.c.revoked_at, DatabaseTime()))
    if not (
        ANY_ID_REGEX.fullmatch(key_id)
        and (owner_tenant := connection.scalar(revoke_statement.returning(keys.c.tenant)))
    ):
        raise NotFoundError(f"There is no API key with the id {key_id[:80]!r}.")
    _write_audit_entry(connection, audit_entry, owner_tenant, key_id)


def find_key(database: Database, key: str) -> Record | None:
    return find_keys(database, [key])[key]


def find_keys(database: Database, api_keys: Collection[str]) -> dict[str, Record | None]:
    rows = database.fetch_rows(
        select(keys).where(keys.c.digest.in_([compute_digest(key) for key in api_keys]))
    )
    rows_by_digest = {row.digest: row for row in rows}
    return {key: rows_by_digest.get(compute_digest(key)) for key in api_keys}


def list_keys(database: Database, tenant: str | None) -> Sequence[Record]:
    """Return the keys of `tenant`, or of all tenants if it is None, newest first."""
    return database.fetch_rows(select(keys).where(_build_tenant_filter(tenant)).order_by(keys.c.id.desc()))


def compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _build_tenant_filter(tenant: str | None) -> ColumnElement[bool]:
    return true() if tenant is None else keys.c.tenant == tenant


def _write_audit_entry(connection: Connection, audit_entry: AuditLogEntry, tenant: str, key_id: str) -> None:
    audit_entry.tenant = tenant
    audit_entry.add_targets(key_id)
    audit_entry.write_entry(connection)
