"""Per-tenant quotas on storage and unfinished jobs."""

from typing import NamedTuple

from sqlalchemy import Connection, func, select

from shapward_jobs.database.schema import UNFINISHED_STATUSES, jobs, uploads
from shapward_jobs.errors import QuotaError
from shapward_jobs.settings import TenantLimits


class Usage(NamedTuple):
    stored_bytes: int
    queued_jobs: int


def compute_usage(connection: Connection, tenant: str) -> Usage:
    size_queries = (
        select(func.sum(table.c.size)).where(table.c.tenant == tenant) for table in (uploads, jobs)
    )
    job_count_query = select(func.count()).where(
        jobs.c.tenant == tenant, jobs.c.status.in_(UNFINISHED_STATUSES)
    )
    totals = connection.execute(
        select(*(query.scalar_subquery() for query in (*size_queries, job_count_query)))
    ).one()
    upload_bytes, result_bytes, queued_job_count = (int(total or 0) for total in totals)
    return Usage(upload_bytes + result_bytes, queued_job_count)


def check_quota(
    connection: Connection, tenant: str, limits: TenantLimits, *, added_bytes: int, is_job: bool
) -> None:
    """Raise QuotaError if `added_bytes`, or one more job when `is_job` is true, would exceed `limits`.

    Result sizes are unknown at submission, so accepted jobs can exceed the storage quota.
    """
    current_usage = compute_usage(connection, tenant)
    if current_usage.stored_bytes + added_bytes > limits.max_storage_mb << 20:
        raise QuotaError(
            f"The request would exceed the storage quota (max_storage_mb={limits.max_storage_mb}); the "
            f"tenant uses {current_usage.stored_bytes / 2**20:,.1f} MB. Delete unused data sets, models or "
            "jobs.",
            retry_after=3600,
        )
    if is_job and current_usage.queued_jobs >= limits.max_queued_jobs:
        raise QuotaError(
            f"The tenant has reached its limit of {limits.max_queued_jobs:,} unfinished jobs "
            "(max_queued_jobs). Wait for a job to finish, or cancel one.",
            retry_after=5,
        )
