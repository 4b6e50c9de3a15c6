"""The standby thread of a worker, which starts new jobs while the main thread runs a long step."""

import logging

from sqlalchemy import func, select

from shapward_jobs.backend import Backend
from shapward_jobs.database.schema import DatabaseTime, jobs, steps
from shapward_jobs.runtime.periodic import PeriodicTask
from shapward_worker.worker import Worker

BUSY_THRESHOLD_SECONDS = 1.5
STANDBY_TIME_SLICE_SECONDS = 2.0
POLL_INTERVAL_SECONDS = 0.25
"""Also the minimum age of a job that this thread starts, so that idle workers can claim it first."""

logger = logging.getLogger("shapward.worker")


def start_standby_thread(backend: Backend, worker: Worker) -> None:
    def start_new_job() -> None:
        if worker.get_busy_seconds() > BUSY_THRESHOLD_SECONDS and (job_id := _find_next_new_job(backend)):
            # A new Worker shares no model with the main thread, and caches none after this job.
            with Worker(backend, worker.name, STANDBY_TIME_SLICE_SECONDS) as standby_worker:
                standby_worker.handle_message(job_id, 0)

    PeriodicTask(
        "Polling for new jobs",
        start_new_job,
        POLL_INTERVAL_SECONDS,
        logger,
        backoff_seconds=BUSY_THRESHOLD_SECONDS,
    ).start_thread()


def _find_next_new_job(backend: Backend) -> str | None:
    """Return the id of the oldest new job of the tenant with the fewest new jobs, or None.

    A job is new while its status is `accepted`, which excludes jobs with a previous attempt.
    """
    new_jobs_query = (
        select(func.min(jobs.c.id)).join(steps).where(steps.c.state == "ready", jobs.c.status == "accepted")
    )
    per_tenant_query = new_jobs_query.where(
        jobs.c.created_at < DatabaseTime() - POLL_INTERVAL_SECONDS
    ).group_by(jobs.c.tenant)
    rows = backend.database.fetch_rows(per_tenant_query.order_by(func.count(), func.min(jobs.c.id)).limit(1))
    return rows[0][0] if rows else None
