"""The FastAPI application. The server must set `backend`, `sandbox` and `is_stopping` on `app.state`."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from anyio import to_thread
from fastapi import FastAPI
from fastapi_offline import FastAPIOffline

from shapward_gateway.auth.oidc import TokenVerifier
from shapward_gateway.auth.rate_limiter import RateLimiter
from shapward_gateway.batch_loader import BatchLoader
from shapward_gateway.middleware.audit_writer import AuditWriter
from shapward_gateway.middleware.error_handlers import register_error_handlers
from shapward_gateway.middleware.request_logging import RequestLoggingMiddleware
from shapward_gateway.periodic_tasks import start_periodic_task
from shapward_gateway.routes import api_keys, audit, datasets, health, models, usage, web_ui
from shapward_gateway.routes.explanations import endpoints
from shapward_gateway.routes.jobs import endpoints as jobs
from shapward_gateway.routes.webhooks import endpoints as webhooks
from shapward_gateway.routes.webhooks.sender import WebhookSender
from shapward_jobs.job_spec import RELEASE_VERSION
from shapward_jobs.tenants.api_keys import find_keys
from shapward_jobs.tenants.repository import find_jobs
from shapward_jobs.tenants.retention import delete_expired_resources

API_DESCRIPTION = """Upload a model and a table, submit a job, poll it, and download its result.

Every `/v1` request requires `Authorization: Bearer KEY`. Errors are RFC 9457 problem details."""


def create_app() -> FastAPI:
    app = FastAPIOffline(
        title="Shapward",
        version=RELEASE_VERSION,
        description=API_DESCRIPTION,
        lifespan=_manage_lifespan,
        redoc_url=None,
        # The default validator badge would send this service's URL to an external host.
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        # Each multipart part may buffer 1 MB in memory.
        form_limits={"max_files": 100, "max_fields": 200},
        # Tracing and logs would export exception messages, which may contain table values, to OpenTelemetry.
        telemetry={"tracing": False, "logs": False},
    )
    for route_module in (datasets, models, jobs, endpoints, usage, api_keys, audit, webhooks, health, web_ui):
        app.include_router(route_module.router)
    app.add_middleware(RequestLoggingMiddleware)
    register_error_handlers(app)
    return app


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    state, backend = app.state, app.state.backend
    settings = backend.settings
    state.token_verifier = TokenVerifier(settings) if settings.oidc_issuer else None
    state.key_loader, state.job_loader = (
        BatchLoader(backend.database, find_keys),
        BatchLoader(backend.database, find_jobs),
    )
    state.rate_limiter = RateLimiter(settings)
    state.audit_writer = AuditWriter(backend.database)
    tasks = [
        start_periodic_task("Writing the audit log", state.audit_writer.flush_entries, 0.5),
        start_periodic_task(
            "Sending webhooks",
            WebhookSender(backend).send_due_messages,
            0.5 if settings.webhook_hosts else 60,
        ),
    ]
    if retention_days := settings.retention_days:
        delete_expired = partial(to_thread.run_sync, delete_expired_resources, backend, retention_days)
        tasks.append(
            start_periodic_task("Deleting expired resources", delete_expired, min(60, retention_days * 86400))
        )
    yield
    for task in tasks:
        task.stop_loop()
    await state.audit_writer.flush_entries()
