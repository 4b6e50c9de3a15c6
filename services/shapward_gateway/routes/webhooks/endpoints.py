"""`/v1/webhooks`: register the URLs that are notified when a tenant's job ends."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict, Field

from shapward_gateway.auth.dependencies import CurrentTenant, create_authenticated_router, require_scope
from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_gateway.routes.common import Page, format_example_id
from shapward_gateway.routes.webhooks.sender import validate_webhook_url
from shapward_jobs.webhooks import repository

router = create_authenticated_router("webhooks")


class WebhookRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    url: str = Field(
        max_length=2000,
        description="The receiver's URL. Its host must be listed in SHAPWARD_WEBHOOK_HOSTS.",
        examples=["https://analytics.example.org/shapward"],
    )


class Webhook(BaseModel):
    id: str = Field(examples=[format_example_id("webhook")])
    url: str
    created_at: datetime
    last_outcome: str | None = Field(description="The latest delivery's result.", examples=["HTTP 204"])


class NewWebhook(Webhook):
    secret: str = Field(description="The Standard Webhooks signing secret. Returned only in this response.")


@router.post(
    "",
    status_code=201,
    openapi_extra=require_scope("admin"),
    responses=describe_error_responses(400, 409, 413),
)
def create_webhook(tenant: CurrentTenant, body: WebhookRequest) -> NewWebhook:
    """Register a URL that receives a POST request whenever a job of this tenant ends."""
    return NewWebhook(
        **repository.create_webhook(tenant, str(validate_webhook_url(body.url, tenant.backend.settings)))
    )


@router.get("", openapi_extra=require_scope("admin"))
def list_webhooks(tenant: CurrentTenant) -> Page[Webhook]:
    """List this tenant's webhooks, newest first."""
    return Page(items=[Webhook(**webhook) for webhook in repository.list_webhooks(tenant)], next=None)


@router.delete(
    "/{id}", status_code=204, openapi_extra=require_scope("admin"), responses=describe_error_responses(404)
)
def delete_webhook(tenant: CurrentTenant, id: str) -> None:
    """Delete a webhook and discard its undelivered messages."""
    repository.delete_webhook(tenant, id)
