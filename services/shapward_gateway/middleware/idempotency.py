"""`Idempotency-Key` handling: a repeated request returns the resource that the first request created."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from anyio import to_thread
from fastapi import Depends, Header, Response

from shapward_gateway.auth.dependencies import CurrentTenant
from shapward_jobs.database.schema import ResourceType
from shapward_jobs.tenants.api_keys import compute_digest
from shapward_jobs.tenants.repository import DuplicateRequestError, IdempotencyKey, TenantRepository

ResourceT = TypeVar("ResourceT")

_HEADER_DESCRIPTION = (
    "A unique string. Repeating a request with it returns the original resource, until that is deleted."
)


@dataclass
class _IdempotentRequest:
    tenant: TenantRepository
    response: Response
    key: str | None

    async def create_resource(
        self,
        resource_type: ResourceType,
        parameters: Any,
        create: Callable[[IdempotencyKey], Awaitable[ResourceT]],
    ) -> ResourceT:
        """Check the quota and call `create`, or return the existing resource if the request is a replay."""
        idempotency_key = (
            IdempotencyKey(compute_digest(self.key), compute_digest(json.dumps(parameters, default=str)))
            if self.key
            else IdempotencyKey()
        )
        try:
            await to_thread.run_sync(self.tenant.check_admission, resource_type, idempotency_key)
            return await create(idempotency_key)
        except DuplicateRequestError as replay:
            self.response.headers["Idempotent-Replayed"] = "true"
            return replay.resource


async def _build_idempotent_request(
    tenant: CurrentTenant,
    response: Response,
    key: Annotated[
        str | None, Header(alias="Idempotency-Key", max_length=255, description=_HEADER_DESCRIPTION)
    ] = None,
) -> _IdempotentRequest:
    return _IdempotentRequest(tenant, response, key)


IdempotentRequest = Annotated[_IdempotentRequest, Depends(_build_idempotent_request)]
