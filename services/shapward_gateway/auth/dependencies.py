"""Authentication, authorization and request size limits, all applied before the request body is parsed."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from python_multipart.multipart import parse_options_header
from starlette.types import Message

from shapward.errors import ModelError, TableError
from shapward_gateway.auth.authentication import authenticate_credential
from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_gateway.sandbox.process_pool import Sandbox, SandboxError
from shapward_jobs.tenants.api_keys import SCOPES, Scope
from shapward_jobs.tenants.repository import TenantRepository

MAX_JSON_BODY_MB = 8

_bearer_scheme = HTTPBearer(
    scheme_name="key",
    description="An API key from `shapward keys create`, or an access token from the OIDC issuer.",
    auto_error=False,
)


def require_scope(scope: Scope) -> dict[str, Any]:
    """Return the `openapi_extra` that requires `scope`. The default is read for GET, otherwise write."""
    return {"x-scope": scope}


class _AuthenticatedRoute(APIRoute):
    """A route that authenticates before reading the body, so unauthenticated uploads cannot fill the disk.

    A dependency cannot do this, because FastAPI reads the body before it runs dependencies.
    """

    accepts_uploads = False

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        self.openapi_extra = require_scope("read" if self.methods == {"GET"} else "write") | (
            self.openapi_extra or {}
        )
        route_handler, scope = super().get_route_handler(), self.openapi_extra["x-scope"]

        async def handle_request(request: Request) -> Response:
            audit_entry = request.state.entry
            audit_entry.action, audit_entry.status = self.name, self.status_code or 200
            audit_entry.add_targets(*request.path_params.values())
            tenant = request.state.tenant = await _authorize_request(request, scope)
            is_upload = (
                self.accepts_uploads and "multipart/" in request.headers.get("content-type", "").lower()
            )
            limit_mb = tenant.backend.settings.max_upload_mb if is_upload else MAX_JSON_BODY_MB
            try:
                return await route_handler(_limit_request_body(request, limit_mb))
            except (FileNotFoundError, SandboxError, ModelError, TableError):
                # If a resource that the request refers to was deleted concurrently, report that instead.
                await to_thread.run_sync(tenant.check_targets_exist)
                raise

        return handle_request


class _UploadRoute(_AuthenticatedRoute):
    accepts_uploads = True


def create_authenticated_router(resource: str, *, accepts_uploads: bool = False) -> APIRouter:
    return APIRouter(
        prefix=f"/v1/{resource}",
        tags=[resource],
        route_class=_UploadRoute if accepts_uploads else _AuthenticatedRoute,
        dependencies=[Depends(_bearer_scheme)],
        responses=describe_error_responses(401, 403, 422, 429, 503, 507),
    )


async def _authorize_request(request: Request, required_scope: Scope) -> TenantRepository:
    state, audit_entry = request.app.state, request.state.entry
    if not (authorization := await _bearer_scheme(request)):
        raise HTTPException(
            401, "Missing header `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"}
        )
    tenant_name, granted_scope = await authenticate_credential(
        state.key_loader, state.token_verifier, authorization.credentials, audit_entry
    )
    state.rate_limiter.consume_token(tenant_name)
    if granted_scope is None or SCOPES.index(granted_scope) < SCOPES.index(required_scope):
        raise HTTPException(
            403,
            f"This operation requires the {required_scope} scope. The credential's scope is "
            f"{granted_scope or 'none'}.",
            {"WWW-Authenticate": f'Bearer error="insufficient_scope", scope="{required_scope}"'},
        )
    return TenantRepository(state.backend, tenant_name, audit_entry)


def _limit_request_body(request: Request, limit_mb: int) -> Request:
    """Wrap `request` to reject a body larger than `limit_mb` (413) or a truncated multipart body (400)."""
    received_bytes, previous_tail = 0, b""
    # The multipart parser silently drops a truncated last part, so check for the closing boundary.
    boundary = parse_options_header(request.headers.get("content-type"))[1].get(b"boundary")
    closing_boundary = b"--%s--" % boundary if boundary else b""

    def check_body_size(byte_count: int) -> None:
        if byte_count > limit_mb << 20:
            raise HTTPException(413, f"The request body exceeds the limit of {limit_mb} MB.")

    async def receive_message() -> Message:
        nonlocal received_bytes, previous_tail, closing_boundary
        message = await request.receive()
        if message["type"] == "http.request":
            received_bytes += len(message["body"])
            check_body_size(received_bytes)
            search_buffer = previous_tail + message["body"]
            closing_boundary, previous_tail = (
                b"" if closing_boundary in search_buffer else closing_boundary,
                search_buffer[-len(closing_boundary) - 1 :],
            )
            if closing_boundary and not message["more_body"]:
                raise HTTPException(400, "The multipart body is truncated: its closing boundary is missing.")
        return message

    check_body_size(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive_message)


async def _get_tenant(request: Request) -> TenantRepository:
    return request.state.tenant


async def _get_sandbox(request: Request) -> Sandbox:
    return request.app.state.sandbox


CurrentTenant = Annotated[TenantRepository, Depends(_get_tenant)]
SandboxDependency = Annotated[Sandbox, Depends(_get_sandbox)]
