"""Middleware for the request id, access log, audit entry, latency metric and fallback error response."""

import logging
import re
import time
import uuid

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shapward_gateway.middleware.error_handlers import Problem, build_outage_response
from shapward_gateway.routes.health import request_duration_histogram
from shapward_jobs.audit_log import AuditLogEntry
from shapward_jobs.runtime.logging_config import request_id

_UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
"""A client's X-Request-ID is used only if it is a UUID, since other text might identify a patient."""

log = logging.getLogger("shapward.calls")


class RequestLoggingMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        client_request_id = Headers(scope=scope).get("x-request-id", "")
        request_id.set(
            current_request_id := client_request_id
            if _UUID_PATTERN.fullmatch(client_request_id)
            else str(uuid.uuid4())
        )
        audit_entry = AuditLogEntry(
            "anonymous",
            "unknown" if scope["path"].startswith("/v1") else "",
            request_id=current_request_id,
            address=_get_client_address(scope),
        )
        scope["state"]["entry"] = audit_entry
        start_time, has_response_started = time.perf_counter(), False

        async def send_and_record(message: Message) -> None:
            nonlocal has_response_started
            if message["type"] == "http.response.start":
                has_response_started = True
                MutableHeaders(scope=message).update(_build_response_headers(scope, audit_entry))
                await _record_request(scope, audit_entry, message["status"], time.perf_counter() - start_time)
            await send(message)

        try:
            return await self._app(scope, receive, send_and_record)
        except Exception as error:
            if has_response_started:
                raise
            log.exception("The request failed.")
            problem = Problem.from_error_name(
                "ServiceError",
                f"An unexpected error occurred. Search the log for request id {current_request_id}.",
            )
            return await (build_outage_response(error) or problem.to_response())(
                scope, receive, send_and_record
            )


def _get_client_address(scope: Scope) -> str | None:
    host = (scope["client"] or [""])[0]
    return host if re.fullmatch(r"[0-9a-fA-F:.]{2,45}", host) else None


def _build_response_headers(scope: Scope, audit_entry: AuditLogEntry) -> dict[str, str]:
    headers = {"X-Request-ID": str(audit_entry.request_id), "X-Content-Type-Options": "nosniff"}
    if audit_entry.action:
        headers["Cache-Control"] = "no-store"
    # HSTS applies to all ports of a host, so on localhost it would block the user's other HTTP servers.
    if scope["scheme"] == "https" and not Headers(scope=scope).get("host", "").startswith("localhost"):
        headers["Strict-Transport-Security"] = "max-age=31536000"
    return headers


async def _record_request(
    scope: Scope, audit_entry: AuditLogEntry, status: int, elapsed_seconds: float
) -> None:
    request_duration_histogram.labels(getattr(scope.get("route"), "name", "other"), status).observe(
        elapsed_seconds
    )
    if not audit_entry.action:  # Health checks and static files.
        return
    is_recorded = audit_entry.is_written and audit_entry.status == status
    audit_entry.status = status
    log.info(
        "Request completed.",
        extra={"fields": audit_entry.to_log_fields() | {"seconds": round(elapsed_seconds, 4)}},
    )
    if not is_recorded:
        await scope["app"].state.audit_writer.record_entry(audit_entry)
