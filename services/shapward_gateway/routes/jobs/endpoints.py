"""`/v1/jobs`: submit, poll and cancel jobs, and fetch their results."""

import io
import json
import mimetypes
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, BinaryIO
from urllib.parse import quote

from anyio import to_thread
from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from shapward.errors import OptionError
from shapward.file_names import SUMMARY_FILE
from shapward.options.parsing import dump_explicit_options
from shapward.registry import METHODS
from shapward.reports.file_names import HTML_FILE_NAME, WATERFALL_FILE_NAMES, is_report_file
from shapward_gateway.auth.dependencies import CurrentTenant, SandboxDependency, create_authenticated_router
from shapward_gateway.middleware.error_handlers import Problem, describe_error_responses
from shapward_gateway.middleware.idempotency import IdempotentRequest
from shapward_gateway.routes.common import add_common_routes, format_example_id
from shapward_gateway.routes.jobs.long_polling import WaitSeconds, wait_until_finished
from shapward_gateway.routes.jobs.report_files import get_report_file
from shapward_gateway.routes.jobs.schemas import JobBody
from shapward_jobs.database.records import StoredJob
from shapward_jobs.database.schema import UNFINISHED_STATUSES, JobStatus
from shapward_jobs.errors import NotFoundError
from shapward_jobs.tenants.repository import IdempotencyKey, TenantRepository, require_result

router = create_authenticated_router("jobs")


class Job(BaseModel):
    id: str = Field(examples=[format_example_id("job")])
    kind: str = Field(examples=["shapley"])
    status: JobStatus
    progress: float = Field(ge=0, le=1, description="Estimated fraction; never decreases.", examples=[0.4])
    error: Problem | None = Field(description="Why the job failed.")
    created_at: datetime
    finished_at: datetime | None
    inputs: dict[str, str] = Field(
        examples=[{"model": format_example_id("model"), "data": format_example_id("dataset")}]
    )
    options: dict[str, Any] = Field(
        description="The submitted options.", examples=[{"method": "conditional"}]
    )
    links: dict[str, str] = Field(description="`self`; `cancel` while unfinished; `result` once successful.")


class JobResult(BaseModel):
    """Each kind of job adds its own summary to these fields."""

    model_config = ConfigDict(extra="allow")

    id: str = Field(examples=[format_example_id("job")])
    kind: str = Field(examples=["shapley"])
    options: dict[str, Any] = Field({}, description="The resolved options.")
    notes: list[str] = []
    files: list[str] = Field(examples=[["errors.csv", "result.json", "values.csv", "values.parquet"]])


def _to_job_response(row: StoredJob) -> Job:
    job_spec, job_url = row.spec, f"{router.prefix}/{row.id}"
    links = {"self": job_url}
    if row.status in UNFINISHED_STATUSES:
        links["cancel"] = f"{job_url}/cancel"
    elif row.status == "successful":
        links["result"] = f"{job_url}/result"
    return Job(
        id=row.id,
        kind=job_spec.kind,
        status=row.status,
        progress=1 if row.status == "successful" else round(min(row.progress, 0.99), 4),
        error=Problem.from_error_name(**row.error) if row.error else None,
        created_at=row.created_at,
        finished_at=row.finished_at,
        inputs={name: source.id for name, source in job_spec.inputs.items()},
        options=job_spec.options,
        links=links,
    )


@router.post("", status_code=202, responses=describe_error_responses(400, 404, 409, 413))
async def submit_job(
    tenant: CurrentTenant,
    sandbox: SandboxDependency,
    response: Response,
    idempotent_request: IdempotentRequest,
    body: JobBody,
) -> Job:
    """Validate the inputs and options, and queue the job."""
    options = dump_explicit_options(body)
    kind = options.pop("kind")
    input_ids = {
        input_spec.name: input_id
        for input_spec in METHODS[kind].inputs
        if (input_id := options.pop(input_spec.name, None)) is not None
    }

    async def create_job(idempotency_key: IdempotencyKey) -> StoredJob:
        job_spec = await to_thread.run_sync(tenant.build_job_spec, kind, input_ids, options)
        await sandbox.run_task("validate_job", job_spec=job_spec.model_dump())
        return await to_thread.run_sync(tenant.submit_job, job_spec, idempotency_key)

    job = _to_job_response(
        await idempotent_request.create_resource("job", [kind, input_ids, options], create_job)
    )
    response.headers.update({"Location": job.links["self"], "Retry-After": "1"})
    return job


add_common_routes(router, "job", Job, _to_job_response)


@router.get("/{id}", responses=describe_error_responses(404))
async def get_job(
    tenant: CurrentTenant, request: Request, response: Response, wait_seconds: WaitSeconds, id: str
) -> Job:
    """Return the job's state. With `wait`, respond when the job ends or the timeout expires."""
    job = await _fetch_job(request, tenant, id)
    if wait_seconds and job.status in UNFINISHED_STATUSES:
        await wait_until_finished(request.app, tenant.name, job, wait_seconds)
        job = await _fetch_job(request, tenant, id)
    if job.status in UNFINISHED_STATUSES:
        response.headers["Retry-After"] = "1"
    return _to_job_response(job)


@router.post("/{id}/cancel", responses=describe_error_responses(404, 409))
def cancel_job(tenant: CurrentTenant, id: str) -> Job:
    """Stop an unfinished job. Its status becomes `dismissed`."""
    return _to_job_response(tenant.cancel_job(id))


@router.get("/{id}/result", responses=describe_error_responses(404, 409))
def get_result(tenant: CurrentTenant, id: str) -> JobResult:
    """Return the summary of a successful job, and the names of its files."""
    job = _find_job_with_file(tenant, id, SUMMARY_FILE)
    with tenant.backend.store.open_file(f"{job.path}/{SUMMARY_FILE}") as file:
        return JobResult(**json.load(file) | {"id": id, "files": job.files})


@router.get(
    "/{id}/files/{name}",
    response_class=StreamingResponse,
    responses={200: {"content": {"*/*": {}}}, **describe_error_responses(404, 409, 413)},
)
async def get_file(
    tenant: CurrentTenant,
    sandbox: SandboxDependency,
    id: str,
    name: str,
    row: Annotated[str | None, Query(description="In a report, add the waterfall of this row id.")] = None,
) -> StreamingResponse:
    """Download a result file, such as `values.csv`. Reports and figures are rendered on first request."""
    if row is not None and not is_report_file(name):
        raise OptionError(f"`row` applies only to report.html, report.pdf and the figures, not to {name!r}.")
    required_file_name = HTML_FILE_NAME if row is not None and name in WATERFALL_FILE_NAMES else name
    job = await to_thread.run_sync(_find_job_with_file, tenant, id, required_file_name)
    tenant.audit_entry.targets.append(name)  # Safe to audit: `name` is now known to be a generated file name.
    file: BinaryIO
    if is_report_file(name):
        file = io.BytesIO(await get_report_file(tenant, sandbox, job, name, row))
    else:
        file = await to_thread.run_sync(tenant.backend.store.open_file, f"{job.path}/{name}")
    headers = {
        "Content-Length": str(file.seek(0, 2)),
        "Content-Disposition": f'attachment; filename="{quote(name)}"',
        "Content-Security-Policy": "sandbox allow-scripts allow-downloads"
        if name == HTML_FILE_NAME
        else "sandbox",
    }
    media_type = mimetypes.guess_type(name)[0] or "application/octet-stream"
    return StreamingResponse(_read_chunks(file), headers=headers, media_type=media_type)


async def _fetch_job(request: Request, tenant: TenantRepository, job_id: str) -> StoredJob:
    cipher = tenant.backend.record_cipher
    if cipher.is_key_cached(job_id) and (
        row := await request.app.state.job_loader.load_row((tenant.name, job_id))
    ):
        return StoredJob.from_row(row, cipher)
    return await to_thread.run_sync(tenant.get_resource, "job", job_id)


def _find_job_with_file(tenant: TenantRepository, job_id: str, file_name: str) -> StoredJob:
    job = tenant.get_resource("job", job_id)
    require_result(job)
    if file_name not in job.files:
        raise NotFoundError(f"The result has no file {file_name!r}. It has {', '.join(job.files)}.")
    return job


def _read_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(1 << 20):
            yield chunk
