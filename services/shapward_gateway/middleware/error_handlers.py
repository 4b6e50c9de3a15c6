"""Converts exceptions to RFC 9457 problem detail responses."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from sqlalchemy.exc import OperationalError, TimeoutError
from starlette.exceptions import HTTPException

from shapward.errors import ShapwardError, format_names
from shapward.options.suggestions import format_suggestion
from shapward.registry import METHODS
from shapward_jobs.errors import QuotaError
from shapward_jobs.storage.base import DISK_FULL_ERRNOS, STORE_UNAVAILABLE_ERRNO

MEDIA_TYPE = "application/problem+json"

_STATUS_AND_TITLE_BY_ERROR = {
    "ModelError": (422, "The model cannot be used"),
    "TableError": (422, "The table cannot be used"),
    "OptionError": (422, "The request is not valid"),
    "LimitError": (413, "A limit was exceeded"),
    "NotFoundError": (404, "Not found"),
    "ConflictError": (409, "Conflict with the resource's state"),
    "QuotaError": (429, "The tenant's quota is exceeded"),
    "ServiceError": (500, "The service failed"),
    "ShapwardError": (422, "The input cannot be used"),
}

_STATUS_DESCRIPTIONS = {
    400: "The body cannot be parsed.",
    401: "The key or token is missing, unknown, revoked or expired.",
    403: "The scope of the key or token is insufficient.",
    404: "The tenant has no resource with this id.",
    409: "The request conflicts with the current state of the resource.",
    413: "The input exceeds a limit.",
    422: "The input is invalid. `detail` names the cause.",
    429: "The tenant has reached its limit of requests, unfinished jobs or storage. See `Retry-After`.",
    503: "A dependency of the service is unavailable. `detail` names it.",
    507: "The service's disk is full. Nothing was stored.",
}


class Problem(BaseModel):
    type: str = Field(examples=["urn:shapward:TableError"])
    title: str = Field(examples=[_STATUS_AND_TITLE_BY_ERROR["TableError"][1]])
    status: int = Field(examples=[422])
    detail: str = Field(description="The cause and the remedy.", examples=["The data table is empty."])

    @classmethod
    def from_error_name(cls, name: str, detail: str) -> "Problem":
        """Return the problem for the `ShapwardError` subclass called `name`."""
        status, title = _STATUS_AND_TITLE_BY_ERROR.get(name, _STATUS_AND_TITLE_BY_ERROR["ShapwardError"])
        return cls(type=f"urn:shapward:{name}", title=title, status=status, detail=detail)

    @classmethod
    def from_status(cls, status: int, detail: str) -> "Problem":
        return cls(type="about:blank", title=HTTPStatus(status).phrase, status=status, detail=detail)

    def to_response(self, headers: Mapping[str, str] | None = None) -> Response:
        return Response(json.dumps(self.model_dump()), self.status, headers, MEDIA_TYPE)


def describe_error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {status: {"description": _STATUS_DESCRIPTIONS[status], "content": content} for status in statuses}


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(ShapwardError)
    async def handle_shapward_error(_: Request, error: ShapwardError) -> Response:
        headers = {"Retry-After": str(error.retry_after)} if isinstance(error, QuotaError) else None
        return Problem.from_error_name(type(error).__name__, str(error)).to_response(headers)

    @app.exception_handler(HTTPException)
    async def handle_http_exception(_: Request, error: HTTPException) -> Response:
        # FastAPI wraps any exception raised while reading the body in a 400, so check its cause.
        problem = Problem.from_status(error.status_code, error.detail)
        return build_outage_response(error.__cause__) or problem.to_response(error.headers)

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(_: Request, error: RequestValidationError) -> Response:
        return Problem.from_error_name("OptionError", _format_validation_errors(error.errors())).to_response()


def build_outage_response(error: BaseException | None) -> Response | None:
    """Return a 503 or 507 response if `error` is a database, file store or disk outage, otherwise None."""
    if isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS:
        return Problem.from_status(507, "The service's disk is full. Nothing was stored.").to_response()
    is_read_only = getattr(getattr(error, "orig", None), "sqlstate", None) == "25006"  # as in a failover
    if is_read_only or isinstance(error, OperationalError | TimeoutError):
        return Problem.from_status(503, "The database is not available.").to_response({"Retry-After": "2"})
    if isinstance(error, OSError) and error.errno == STORE_UNAVAILABLE_ERRNO:
        return Problem.from_status(503, "The file store is not available.").to_response({"Retry-After": "2"})
    return None


def _suggest_job_field(location: Sequence[Any]) -> str:
    """Return a suggestion for the unknown field at ("body", kind, name), and "" for any other location."""
    if len(location) != 3 or location[1] not in METHODS:
        return ""
    method = METHODS[location[1]]
    input_names = [input_spec.name for input_spec in method.inputs]
    return format_suggestion(location[2], [*input_names, *method.options.model_fields])


def _format_validation_errors(errors: Sequence[Any]) -> str:
    messages: dict[str, None] = {}
    for error in errors[:20]:
        # The first part of a location is "body", "query" or "path".
        field_path, message = ".".join(str(segment) for segment in error["loc"][1:3]), error["msg"]
        if error["type"] == "json_invalid":
            field_path, message = "", f"Not valid JSON at character {field_path}: {error['ctx']['error']}"
        elif error["type"] == "extra_forbidden":
            message = f"There is no such field.{_suggest_job_field(error['loc'])}"
        elif error["type"] in ("union_tag_not_found", "union_tag_invalid"):
            field_path, message = "kind", f"Must be one of {format_names(METHODS, len(METHODS))}"
        elif error["type"] == "model_attributes_type":
            message = "Send a JSON object, with Content-Type: application/json"
        elif error["loc"][1:2] == ("file",):
            field_path, message = "file", "Send a file as multipart/form-data, as `curl -F file=@PATH` does"
        messages[f"{field_path or 'body'}: {message}"] = None
    return "; ".join(messages)
