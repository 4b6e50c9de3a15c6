"""Exceptions that are specific to the service."""

from shapward.errors import ShapwardError


class NotFoundError(ShapwardError):
    """The resource does not exist or belongs to another tenant. Clients cannot distinguish the two cases."""


class ConflictError(ShapwardError):
    """The request conflicts with the current state of the resource."""


class QuotaError(ShapwardError):
    """A tenant has reached a quota. `retry_after` is the suggested retry delay in seconds."""

    def __init__(self, detail: str, retry_after: int) -> None:
        super().__init__(detail)
        self.retry_after = retry_after
