"""Pagination and the list, get and delete routes shared by data sets, models and jobs."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Generic, TypeVar

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from shapward_gateway.auth.dependencies import CurrentTenant
from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_jobs.database.schema import ID_PATTERN, ResourceType

ItemT = TypeVar("ItemT", bound=BaseModel)

Cascade = Annotated[bool, Query(description="Also delete every job that derives from it, with its results.")]


class Page(BaseModel, Generic[ItemT]):
    items: list[ItemT]
    next: str | None = Field(description="The URL of the next page, or null on the last page.")


def build_next_page_url(request: Request, rows: Sequence[Any], limit: int) -> str | None:
    """Return the next page's URL, or None on the last page. `rows` must be queried with `limit + 1`."""
    if len(rows) <= limit:
        return None
    return f"{request.url.path}?{request.url.include_query_params(limit=limit, after=rows[-2].id).query}"


def format_example_id(resource_type: str) -> str:
    return f"{resource_type}_0665f2a41c9b307d1e8a5c42f09b6e13"


def add_common_routes(
    router: APIRouter,
    resource_type: ResourceType,
    response_model: type[ItemT],
    to_response: Callable[[Any], ItemT],
) -> None:
    @router.get("", name=f"list_{resource_type}s", response_model=Page[response_model])  # type: ignore[valid-type]
    def list_resources(
        tenant: CurrentTenant,
        request: Request,
        limit: Annotated[int, Query(ge=1, le=200)] = 50,
        after: Annotated[
            str | None, Query(pattern=ID_PATTERN, description="The previous page's last id.")
        ] = None,
    ) -> dict[str, Any]:
        """List this tenant's resources of this type, newest first."""
        rows = tenant.list_resources(resource_type, limit + 1, after)
        return {
            "items": [to_response(row) for row in rows[:limit]],
            "next": build_next_page_url(request, rows, limit),
        }

    if resource_type != "job":  # Jobs have a separate GET route with long polling.

        @router.get(
            "/{id}",
            name=f"get_{resource_type}",
            response_model=response_model,
            responses=describe_error_responses(404),
        )
        def get_resource(tenant: CurrentTenant, id: str) -> ItemT:
            return to_response(tenant.get_resource(resource_type, id))

    @router.delete(
        "/{id}", name=f"delete_{resource_type}", status_code=204, responses=describe_error_responses(404, 409)
    )
    def delete_resource(tenant: CurrentTenant, id: str, cascade: Cascade = False) -> None:
        """Delete the resource.

        Without `cascade`, the request is rejected while an unfinished job needs the resource, or while any
        job stores rows of the data set.
        """
        tenant.delete_resource(resource_type, id, cascade=cascade)
