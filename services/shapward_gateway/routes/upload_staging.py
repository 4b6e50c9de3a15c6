"""Copies uploaded files to a temporary directory that sandbox processes can read."""

import hashlib
import shutil
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from anyio import to_thread
from fastapi import UploadFile


class StagedFile(NamedTuple):
    path: Path
    name: str
    """The client's file name without directories. It is only displayed, never used as a path."""
    digest: str


@asynccontextmanager
async def stage_uploads(files: Sequence[UploadFile]) -> AsyncIterator[list[StagedFile]]:
    """Copy `files` to one temporary directory, which is removed when the context exits."""
    staging_directory = Path(tempfile.mkdtemp())
    try:
        yield [
            await to_thread.run_sync(_stage_upload, file, staging_directory / f"upload-{i}")
            for i, file in enumerate(files)
        ]
    finally:
        await to_thread.run_sync(shutil.rmtree, staging_directory)


def _stage_upload(upload: UploadFile, path: Path) -> StagedFile:
    digest = hashlib.sha256()
    with upload.file as source, path.open("wb") as target:
        while chunk := source.read(1 << 20):
            digest.update(chunk)
            target.write(chunk)
    return StagedFile(path, PureWindowsPath(upload.filename or "").name or path.name, digest.hexdigest())
