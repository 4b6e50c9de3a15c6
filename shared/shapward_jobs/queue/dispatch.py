"""Select the ready steps to publish to the queue.

The queue is FIFO, so it is kept short: each tenant has at most `MAX_UNCLAIMED_MESSAGES` unclaimed messages,
and a free slot goes to the tenant's least recently served job. This gives round-robin scheduling across
tenants and across each tenant's jobs. Every claim triggers a dispatch, so the limit does not restrict the
number of busy workers.
"""

import logging

from sqlalchemy import func, select, update

from shapward_jobs.backend import Backend
from shapward_jobs.database.schema import DatabaseTime, jobs, steps

MAX_UNCLAIMED_MESSAGES = 2
REPUBLISH_TIMEOUT_SECONDS = 5
"""A message that is still unclaimed after this time is republished. Workers ignore duplicates."""

logger = logging.getLogger("shapward.jobs")


def dispatch_ready_steps(backend: Backend) -> None:
    """Publish ready steps up to each tenant's limit.

    Errors are logged, not raised: the steps remain in the database, and the reconciler retries.
    """
    try:
        _publish_ready_steps(backend)
    except Exception as error:
        logger.warning("Publishing ready steps failed (%s); it will be retried.", type(error).__name__)


def _publish_ready_steps(backend: Backend) -> None:
    database = backend.database
    ready_filter, unpublished_filter = (
        steps.c.state == "ready",
        steps.c.published_at < DatabaseTime() - REPUBLISH_TIMEOUT_SECONDS,
    )
    count_query = (
        select(jobs.c.tenant, func.count().filter(~unpublished_filter)).join(steps).where(ready_filter)
    )
    for tenant, published_count in database.fetch_rows(count_query.group_by(jobs.c.tenant)):
        if published_count >= MAX_UNCLAIMED_MESSAGES:
            continue
        ready_steps_query = (
            select(steps.c.job_id, steps.c.number).join(jobs).where(jobs.c.tenant == tenant, ready_filter)
        )
        next_steps_query = ready_steps_query.where(unpublished_filter).order_by(
            jobs.c.served_at, jobs.c.id, steps.c.number
        )
        for job_id, step_number in database.fetch_rows(
            next_steps_query.limit(MAX_UNCLAIMED_MESSAGES - published_count)
        ):
            job_filter = steps.c.job_id == job_id
            unlocked_step_query = (
                select(steps.c.number)
                .where(job_filter, steps.c.number == step_number, ready_filter, unpublished_filter)
                .correlate(None)
            )
            # Use SKIP LOCKED: every process dispatches, and a suspended process may hold this row's lock.
            unlocked_step_query = unlocked_step_query.with_for_update(skip_locked=True)
            mark_statement = update(steps).where(
                job_filter, steps.c.number == unlocked_step_query.scalar_subquery()
            )
            with database.begin_write(durable=False) as connection:
                updated_row_count = connection.execute(
                    mark_statement.values(published_at=DatabaseTime())
                ).rowcount
            if updated_row_count:
                backend.broker.publish_step(job_id, step_number)
