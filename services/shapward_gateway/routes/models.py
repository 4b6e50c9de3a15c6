"""`/v1/models`: uploaded model files, stored unmodified."""

from datetime import datetime
from typing import Annotated, Any

from anyio import to_thread
from fastapi import Form, Response, UploadFile
from pydantic import BaseModel, ConfigDict, Field

from shapward.errors import ModelError, OptionError
from shapward.models.formats.detection import describe_formats
from shapward.options.model_loading import ModelOptions
from shapward.options.parsing import dump_explicit_options, from_text
from shapward_gateway.auth.dependencies import CurrentTenant, SandboxDependency, create_authenticated_router
from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_gateway.middleware.idempotency import IdempotentRequest
from shapward_gateway.routes.common import add_common_routes, format_example_id
from shapward_gateway.routes.upload_staging import stage_uploads
from shapward_gateway.sandbox.process_pool import SandboxError
from shapward_jobs.database.records import StoredUpload
from shapward_jobs.tenants.repository import IdempotencyKey

router = create_authenticated_router("models", accepts_uploads=True)

_OPTION_DESCRIPTIONS = {name: field.description for name, field in ModelOptions.model_fields.items()}


class ModelUpload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: list[UploadFile] = Field(description=f"One {describe_formats()} file. Pickles are rejected.")
    missing: str = Field("", description=_OPTION_DESCRIPTIONS["missing"], examples=["-999"])
    categories: str = Field(
        "", description=_OPTION_DESCRIPTIONS["categories"], examples=['{"sex": ["F", "M"]}']
    )
    features: str = Field("", description=_OPTION_DESCRIPTIONS["features"], examples=['["age", "sex"]'])
    offset_column: str = Field(
        "", description=_OPTION_DESCRIPTIONS["offset_column"], examples=["log_exposure"]
    )
    prediction_column: str = Field(
        "", description=_OPTION_DESCRIPTIONS["prediction_column"], examples=["risk"]
    )


class Model(BaseModel):
    id: str = Field(examples=[format_example_id("model")])
    created_at: datetime
    file: str = Field(examples=["model.json"])
    features: list[str] = Field(examples=[["age", "sex"]])
    objective: str = Field(examples=["binary:logistic"])
    task: str = Field(examples=["binary"])
    n_outputs: int
    classes: list[Any] | None
    categories: dict[str, list[Any]]
    notes: list[str]


def _to_model_response(row: StoredUpload) -> Model:
    return Model(id=row.id, created_at=row.created_at, **row.description)


@router.post("", status_code=201, responses=describe_error_responses(400, 413))
async def upload_model(
    tenant: CurrentTenant,
    sandbox: SandboxDependency,
    response: Response,
    idempotent_request: IdempotentRequest,
    form: Annotated[ModelUpload, Form(media_type="multipart/form-data")],
) -> Model:
    """Store a model file. The format is detected from the content."""
    if len(form.file) != 1:
        raise OptionError(f"file must be exactly one model file, got {len(form.file)}.")
    options = dump_explicit_options(
        from_text(ModelOptions, {name: getattr(form, name) or None for name in _OPTION_DESCRIPTIONS})
    )

    async def store_model(idempotency_key: IdempotencyKey) -> StoredUpload:
        try:
            description = await sandbox.run_task("read_model", path=str(path), options=options)
        except SandboxError as error:
            raise ModelError(f"The model file is probably corrupt: its parser {error}.") from None
        except ModelError as error:
            raise ModelError(str(error).replace(str(path), name).replace(path.name, name)) from None
        description["file"] = name
        return await to_thread.run_sync(
            tenant.add_upload, "model", path, options, description, idempotency_key
        )

    async with stage_uploads(form.file) as [(path, name, digest)]:
        row = await idempotent_request.create_resource("model", [options, name, digest], store_model)
    response.headers["Location"] = f"{router.prefix}/{row.id}"
    return _to_model_response(row)


add_common_routes(router, "model", Model, _to_model_response)
