"""`/v1/audit`: read a tenant's audit log. Requires the admin scope."""

from datetime import datetime
from typing import Annotated

from anyio import to_thread
from fastapi import Query, Request
from pydantic import BaseModel, Field

from shapward_gateway.auth.dependencies import CurrentTenant, create_authenticated_router, require_scope
from shapward_gateway.routes.common import Page, build_next_page_url, format_example_id
from shapward_jobs.audit_log import build_audit_query, convert_rows_to_dicts
from shapward_jobs.database.schema import ANY_ID_REGEX, audit

router = create_authenticated_router("audit")


class AuditEntry(BaseModel):
    id: int
    at: datetime
    actor: str = Field(
        description="A key's id, `oidc:` and a token's subject, `operator`, `retention` or `service`.",
        examples=[format_example_id("key")],
    )
    action: str = Field(description="The OpenAPI operation id.", examples=["get_file"])
    targets: list[str] = Field(examples=[[format_example_id("job"), "values.csv"]])
    status: int | None = Field(description="The HTTP status code, if it was a request.", examples=[200])
    request_id: str | None
    address: str | None = Field(examples=["192.0.2.7"])


@router.get("", openapi_extra=require_scope("admin"))
async def list_audit(
    tenant: CurrentTenant,
    request: Request,
    limit: Annotated[int, Query(ge=1, le=1000)] = 200,
    after: Annotated[int | None, Query(ge=1, le=2**53, description="The previous page's last id.")] = None,
    target: Annotated[
        str | None, Query(pattern=f"^{ANY_ID_REGEX.pattern}$", description="Filter by this target id.")
    ] = None,
) -> Page[AuditEntry]:
    """List this tenant's audit entries, newest first, including reads and rejected requests."""
    await request.app.state.audit_writer.try_flush()
    query = build_audit_query(tenant.name, target).order_by(audit.c.id.desc()).limit(limit + 1)
    rows = await to_thread.run_sync(
        tenant.backend.database.fetch_rows, query.where(audit.c.id < after) if after else query
    )
    return Page(
        items=[AuditEntry(**row) for row in convert_rows_to_dicts(rows[:limit])],
        next=build_next_page_url(request, rows, limit),
    )
