"""Create, list and delete a tenant's webhooks. The URL and the signing secret are stored encrypted."""

import base64
import secrets
from contextlib import suppress
from typing import Any

from sqlalchemy import delete, func, insert, select

from shapward_jobs.database.engine import Record, acquire_advisory_lock
from shapward_jobs.database.schema import ANY_ID_REGEX, DatabaseTime, generate_id, webhooks
from shapward_jobs.errors import ConflictError, NotFoundError
from shapward_jobs.storage import garbage_collection
from shapward_jobs.storage.encryption import get_data_key_path
from shapward_jobs.tenants.repository import TenantRepository

MAX_WEBHOOKS_PER_TENANT = 20
SECRET_PREFIX = "whsec_"


def create_webhook(tenant: TenantRepository, url: str) -> dict[str, Any]:
    webhook_id, backend = generate_id("webhook"), tenant.backend
    secret = SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()
    with backend.database.begin_write() as connection:
        acquire_advisory_lock(connection, tenant.name)
        if (
            connection.execute(select(func.count()).where(webhooks.c.tenant == tenant.name)).scalar_one()
            >= MAX_WEBHOOKS_PER_TENANT
        ):
            raise ConflictError(
                f"The tenant has reached its limit of {MAX_WEBHOOKS_PER_TENANT} webhooks. Delete one first."
            )
        ciphertext = backend.record_cipher.create_key_and_encrypt(webhook_id, {"url": url, "secret": secret})
        insert_statement = insert(webhooks).values(
            id=webhook_id, tenant=tenant.name, created_at=DatabaseTime(), sealed=ciphertext
        )
        row = connection.execute(insert_statement.returning(webhooks)).one()
        tenant.audit_entry.add_targets(webhook_id)
        tenant.audit_entry.write_entry(connection)
    return _decrypt_row(tenant, row)


def list_webhooks(tenant: TenantRepository) -> list[dict[str, Any]]:
    tenant_query, decrypted_webhooks = select(webhooks).where(webhooks.c.tenant == tenant.name), []
    for row in tenant.backend.database.fetch_rows(tenant_query.order_by(webhooks.c.id.desc())):
        with suppress(FileNotFoundError):  # The webhook was deleted concurrently.
            decrypted_webhooks.append(_decrypt_row(tenant, row))
    return decrypted_webhooks


def delete_webhook(tenant: TenantRepository, webhook_id: str) -> None:
    delete_statement = delete(webhooks).where(webhooks.c.tenant == tenant.name, webhooks.c.id == webhook_id)
    with tenant.backend.database.begin_write() as connection:
        if not (ANY_ID_REGEX.fullmatch(webhook_id) and connection.execute(delete_statement).rowcount):
            raise NotFoundError(f"There is no webhook with the id {webhook_id[:80]!r}.")
        garbage_collection.schedule_deletion(connection, get_data_key_path(webhook_id))
        tenant.audit_entry.write_entry(connection)
    garbage_collection.collect_garbage(tenant.backend, [webhook_id])


def _decrypt_row(tenant: TenantRepository, row: Record) -> dict[str, Any]:
    return row._asdict() | tenant.backend.record_cipher.decrypt_value(row.id, row.sealed)
