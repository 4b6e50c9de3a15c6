"""`/v1/keys`: create, list and revoke a tenant's API keys. Requires the admin scope."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from shapward_gateway.auth.dependencies import CurrentTenant, create_authenticated_router, require_scope
from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_gateway.routes.common import Page, format_example_id
from shapward_jobs.tenants import api_keys

router = create_authenticated_router("keys")


class KeyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    scope: api_keys.Scope = Field(
        "write", description="Each of the scopes read, write and admin includes the preceding ones."
    )
    name: str = Field("", max_length=100, description="A label for the key.", examples=["Ward dashboard"])


class Key(BaseModel):
    id: str = Field(
        description="The `actor` of this key's audit entries.", examples=[format_example_id("key")]
    )
    name: str
    scope: api_keys.Scope
    created_at: datetime
    revoked_at: datetime | None


class NewKey(Key):
    key: str = Field(description="Returned only in this response. The service stores only its hash.")


@router.post(
    "", status_code=201, openapi_extra=require_scope("admin"), responses=describe_error_responses(400, 413)
)
def create_key(tenant: CurrentTenant, body: KeyRequest) -> NewKey:
    """Create an API key for this tenant."""
    database = tenant.backend.database
    with database.begin_write() as connection:
        key = api_keys.create_key(connection, tenant.name, body.scope, body.name, tenant.audit_entry)
    key_record = api_keys.find_key(database, key)
    assert key_record
    return NewKey(key=key, **key_record._asdict())


@router.get("", openapi_extra=require_scope("admin"))
def list_keys(tenant: CurrentTenant) -> Page[Key]:
    """List this tenant's API keys, newest first, including revoked keys."""
    rows = api_keys.list_keys(tenant.backend.database, tenant.name)
    return Page(items=[Key(**row._asdict()) for row in rows], next=None)


@router.delete(
    "/{id}", status_code=204, openapi_extra=require_scope("admin"), responses=describe_error_responses(404)
)
def revoke_key(tenant: CurrentTenant, id: str) -> None:
    """Revoke an API key. Subsequent requests with it are rejected. The key remains listed."""
    with tenant.backend.database.begin_write() as connection:
        api_keys.revoke_key(connection, id, tenant.name, tenant.audit_entry)
