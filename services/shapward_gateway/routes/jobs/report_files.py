"""Renders a job's report files in the sandbox on first request, and caches them in the job's directory."""

import asyncio
import tempfile
import zipfile
from pathlib import Path
from typing import BinaryIO
from weakref import WeakValueDictionary

from anyio import to_thread

from shapward_gateway.sandbox.process_pool import Sandbox
from shapward_jobs.database.records import StoredJob
from shapward_jobs.database.schema import get_resource_directory
from shapward_jobs.errors import NotFoundError
from shapward_jobs.tenants.repository import TenantRepository

_render_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()


async def get_report_file(
    tenant: TenantRepository, sandbox: Sandbox, job: StoredJob, name: str, row: str | None
) -> bytes:
    """Return the report file `name` of `job`. With `row` it contains one subject's data and is not cached."""
    # HTML, PDF and SVG share one rendering pass. PNG needs a second pass, so it has a separate archive.
    suffixes = [".png"] if name.endswith(".png") else [".html", ".pdf", ".svg"]
    cache_path = f"{get_resource_directory(job.id)}/report-{suffixes[0][1:]}.zip"
    async with _render_locks.setdefault(cache_path, asyncio.Lock()):
        if (
            row is None
            and (content := await to_thread.run_sync(_read_cached_file, tenant, cache_path, name)) is not None
        ):
            return content
        with tempfile.TemporaryDirectory() as temporary_directory:
            archive_path = Path(temporary_directory, "report.zip")
            requested_suffixes = suffixes if row is None else [name]
            try:
                await sandbox.run_task(
                    "render_report",
                    result_path=job.path,
                    row=row,
                    suffixes=requested_suffixes,
                    output_path=str(archive_path),
                )
                content = await to_thread.run_sync(_read_archive_member, archive_path, name)
                if row is None:
                    await to_thread.run_sync(tenant.backend.store.put_atomically, archive_path, cache_path)
            finally:
                await to_thread.run_sync(_require_job, tenant, job.id)
    return content


def _read_cached_file(tenant: TenantRepository, path: str, name: str) -> bytes | None:
    try:
        with tenant.backend.store.open_file(path) as file:
            return _read_archive_member(file, name)
    except FileNotFoundError:
        return None


def _read_archive_member(archive: Path | BinaryIO, name: str) -> bytes:
    with zipfile.ZipFile(archive) as zip_file:
        if name not in zip_file.namelist():
            raise NotFoundError(f"The job's report, as rendered by this release, has no file {name!r}.")
        return zip_file.read(name)


def _require_job(tenant: TenantRepository, job_id: str) -> None:
    """If the job was deleted during rendering, remove its directory and raise `NotFoundError`."""
    try:
        tenant.get_resource("job", job_id)
    except NotFoundError:
        tenant.backend.store.remove_path(get_resource_directory(job_id))
        raise
