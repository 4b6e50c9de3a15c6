"""Health checks and metrics. They require no authentication, so they expose no tenant name or job id."""

from collections.abc import Callable
from typing import Any, get_args

from anyio import fail_after, to_thread
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, Histogram, generate_latest
from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_jobs.database.engine import Database
from shapward_jobs.database.schema import DatabaseTime, JobStatus, deliveries, garbage, jobs, steps
from shapward_jobs.store_consistency import check_store_matches_database

CHECK_TIMEOUT_SECONDS = 5
"""Timeout of each readiness check. On timeout the check fails and releases its slot in the thread pool."""

router = APIRouter(tags=["operations"])

_registry = CollectorRegistry()
request_duration_histogram = Histogram(
    "shapward_request_seconds",
    "Time until this gateway starts its response.",
    ["operation", "status"],
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 60),
    registry=_registry,
)
_jobs_gauge = Gauge("shapward_jobs", "Stored jobs.", ["status"], registry=_registry)
_steps_gauge = Gauge("shapward_steps", "Steps of unfinished jobs.", ["state"], registry=_registry)
_webhook_messages_gauge = Gauge(
    "shapward_webhook_messages", "Undelivered webhook messages.", registry=_registry
)
_overdue_removals_gauge = Gauge(
    "shapward_overdue_removals", "Stored paths overdue for deletion.", registry=_registry
)
_database_up_gauge = Gauge("shapward_database_up", "If 0, the row counts are stale.", registry=_registry)
_audit_backlog_gauge = Gauge(
    "shapward_audit_backlog", "Audit entries buffered in this gateway.", registry=_registry
)


@router.get("/healthz", name="health")
async def check_health() -> dict[str, str]:
    """Report that the gateway is running."""
    return {"status": "ok"}


@router.get("/readyz", name="readiness", responses=describe_error_responses(503))
async def check_readiness(request: Request) -> dict[str, str]:
    """Check that the database, the file store and the broker are reachable."""
    backend = request.app.state.backend
    checks: dict[str, Callable[[], Any]] = {
        "database": lambda: backend.database.fetch_rows(select(jobs.c.id).limit(1)),
        "file store": lambda: check_store_matches_database(backend),
        "broker": backend.broker.check_connection,
    }
    for name, check in checks.items():
        try:
            with fail_after(CHECK_TIMEOUT_SECONDS):
                await to_thread.run_sync(check, abandon_on_cancel=True)
        except Exception as error:
            raise HTTPException(503, f"The {name} cannot be reached ({type(error).__name__}).") from None
    return {"status": "ok"}


@router.get("/metrics", name="metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """Return request, job, step and backlog metrics in the Prometheus text format."""
    _audit_backlog_gauge.set(len(request.app.state.audit_writer))
    try:
        _update_database_gauges(request.app.state.backend.database)
        _database_up_gauge.set(1)
    except SQLAlchemyError:
        _database_up_gauge.set(0)
    return Response(generate_latest(_registry), media_type=CONTENT_TYPE_LATEST)


def _update_database_gauges(database: Database) -> None:
    _webhook_messages_gauge.set(database.fetch_rows(select(func.count()).select_from(deliveries))[0][0])
    _overdue_removals_gauge.set(
        database.fetch_rows(select(func.count()).where(garbage.c.due_at < DatabaseTime() - 60))[0][0]
    )
    for gauge, column, labels in (
        (_jobs_gauge, jobs.c.status, get_args(JobStatus)),
        (_steps_gauge, steps.c.state, ("ready", "running", "done")),
    ):
        counts = {
            row[0]: row[1] for row in database.fetch_rows(select(column, func.count()).group_by(column))
        }
        for label in labels:
            gauge.labels(label).set(counts.get(label, 0))
