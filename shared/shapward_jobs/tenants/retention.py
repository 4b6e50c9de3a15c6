"""Deletion of uploads and jobs that are older than the retention period."""

from contextlib import suppress

from sqlalchemy import select

from shapward_jobs.audit_log import AuditLogEntry
from shapward_jobs.backend import Backend
from shapward_jobs.database.schema import DatabaseTime, jobs, uploads
from shapward_jobs.errors import ConflictError, NotFoundError
from shapward_jobs.tenants.repository import TenantRepository


def delete_expired_resources(backend: Backend, retention_days: float) -> None:
    """Delete jobs that finished, and uploads that were created, more than `retention_days` ago.

    A resource whose deletion requires `cascade` is skipped until its dependent jobs no longer block it.
    """
    cutoff_time = DatabaseTime() - retention_days * 86400
    expired_jobs_query = select(jobs.c.tenant, jobs.c.id).where(jobs.c.finished_at < cutoff_time)
    expired_uploads_query = select(uploads.c.tenant, uploads.c.id).where(uploads.c.created_at < cutoff_time)
    for query in (expired_jobs_query, expired_uploads_query):
        for tenant, resource_id in backend.database.fetch_rows(query):
            resource_type = resource_id.partition("_")[0]
            with suppress(ConflictError, NotFoundError):
                TenantRepository(
                    backend, tenant, AuditLogEntry("retention", f"delete_{resource_type}")
                ).delete_resource(resource_type, resource_id, cascade=False)
