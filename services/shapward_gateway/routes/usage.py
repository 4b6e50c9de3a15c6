"""`/v1/usage`: a tenant's resource usage and limits."""

from pydantic import Field

from shapward_gateway.auth.dependencies import CurrentTenant, create_authenticated_router
from shapward_jobs.settings import TenantLimits
from shapward_jobs.tenants import quotas

router = create_authenticated_router("usage")


class Usage(TenantLimits):
    tenant: str = Field(examples=["default"])
    stored_bytes: int
    queued_jobs: int


@router.get("")
def get_usage(tenant: CurrentTenant) -> Usage:
    """Return this tenant's stored bytes, number of queued jobs and limits."""
    with tenant.backend.database.engine.connect() as connection:
        usage = quotas.compute_usage(connection, tenant.name)
    limits = tenant.backend.settings.get_tenant_limits(tenant.name).model_dump(
        include=set(TenantLimits.model_fields)
    )
    return Usage(tenant=tenant.name, **usage._asdict(), **limits)
