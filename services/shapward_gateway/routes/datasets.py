"""`/v1/datasets`: uploaded tables, stored as Parquet regardless of the upload format."""

from datetime import datetime
from typing import Annotated

from anyio import to_thread
from fastapi import Form, Response, UploadFile
from pydantic import BaseModel, ConfigDict, Field

from shapward.errors import TableError
from shapward.tables import TableReport
from shapward_gateway.auth.dependencies import CurrentTenant, SandboxDependency, create_authenticated_router
from shapward_gateway.middleware.error_handlers import describe_error_responses
from shapward_gateway.middleware.idempotency import IdempotentRequest
from shapward_gateway.routes.common import add_common_routes, format_example_id
from shapward_gateway.routes.upload_staging import stage_uploads
from shapward_gateway.sandbox.process_pool import SandboxError
from shapward_jobs.database.records import StoredUpload
from shapward_jobs.tenants.repository import IdempotencyKey

router = create_authenticated_router("datasets", accepts_uploads=True)

_PER_FILE_HINT = "Detected by default. For a join, JSON by file name sets it for single files."


class DatasetUpload(BaseModel):
    model_config = ConfigDict(extra="forbid")

    file: list[UploadFile] = Field(description="A table file. Multiple files are joined on their id columns.")
    id_columns: list[str] = Field(
        [],
        description="Each file's join key, if it is not the first column: one for each file in order, "
        "or `file=column`.",
        examples=[["phenotypes.csv=FILE_ID"]],
    )
    missing_codes: list[str] = Field(
        [],
        description="Missing-value codes: `-9999,-999` for all columns, or JSON by column. "
        "An empty list for a column declares all its values valid.",
        examples=[["-9999"]],
    )
    sheet: str = Field("", description=f"The name of the workbook's sheet. {_PER_FILE_HINT}")
    header_rows: list[str] = Field(
        [],
        description="The rows that hold the column names, counted from 1: `3`, `1,2`, or `[]` for none. "
        f"{_PER_FILE_HINT}",
        examples=[["1"]],
    )
    encoding: str = Field("", description=f"The text encoding. {_PER_FILE_HINT}", examples=["utf-8"])
    separator: str = Field(
        "", description=f"The column separator: one character, or `tab`. {_PER_FILE_HINT}", examples=[","]
    )


class Dataset(TableReport):
    id: str = Field(examples=[format_example_id("dataset")])
    created_at: datetime
    files: list[str] = Field(examples=[["cohort.csv"]])


def _to_dataset_response(row: StoredUpload) -> Dataset:
    return Dataset(id=row.id, created_at=row.created_at, **row.description)


@router.post("", status_code=201, responses=describe_error_responses(400, 413))
async def upload_dataset(
    tenant: CurrentTenant,
    sandbox: SandboxDependency,
    response: Response,
    idempotent_request: IdempotentRequest,
    form: Annotated[DatasetUpload, Form(media_type="multipart/form-data")],
) -> Dataset:
    """Store a table, or the join of several. The response reports how each column was parsed."""
    options = {name: _normalize_form_field(getattr(form, name)) for name in ("id_columns", "missing_codes")}
    options |= form.model_dump(include={"sheet", "encoding", "separator"}, exclude_defaults=True)
    if any(form.header_rows):
        options["header_rows"] = ",".join(form.header_rows)

    async def store_dataset(idempotency_key: IdempotencyKey) -> StoredUpload:
        parquet_path = files[0].path.with_name("table.parquet")
        sources = [(str(file.path), file.name) for file in files]
        try:
            report = await sandbox.run_task(
                "read_table", files=sources, output_path=str(parquet_path), options=options
            )
        except SandboxError as error:
            raise TableError(f"The table file is probably corrupt: its parser {error}.") from None
        description = report | {"files": [file.name for file in files]}
        return await to_thread.run_sync(
            tenant.add_upload, "dataset", parquet_path, {}, description, idempotency_key
        )

    async with stage_uploads(form.file) as files:
        row = await idempotent_request.create_resource(
            "dataset", [options, [(file.name, file.digest) for file in files]], store_dataset
        )
    response.headers["Location"] = f"{router.prefix}/{row.id}"
    return _to_dataset_response(row)


def _normalize_form_field(values: list[str]) -> list[str] | str | None:
    """Return None if all `values` are empty (an unused field), a single value as a string, else the list."""
    if not any(values):
        return None
    return values[0] if len(values) == 1 else values


add_common_routes(router, "dataset", Dataset, _to_dataset_response)
