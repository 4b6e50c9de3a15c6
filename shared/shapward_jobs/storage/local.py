"""A file store in a local or mounted directory."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from shapward_jobs.storage.base import MARKER_PATH, Store, StoreError

MIN_FREE_BYTES = 64 << 20
"""Disk space to keep free, so that a database on the same disk can still commit a deletion."""


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self._root = root

    def put_path(self, source_path: Path, path: str) -> None:
        if path != MARKER_PATH:
            self._require_mounted()
        try:
            self._move_and_sync(source_path, self._root / path)
            disk_usage = shutil.disk_usage(self._root)
            if disk_usage.free < min(MIN_FREE_BYTES, disk_usage.total // 20):
                raise OSError(errno.ENOSPC, "The store's disk is full")
        except OSError:
            self._remove_if_exists(path)
            raise

    def _move_and_sync(self, source_path: Path, target_path: Path) -> None:
        target_path.parent.mkdir(parents=True, exist_ok=True)
        if target_path.is_dir():  # written by an attempt whose claim was lost in a power failure
            shutil.rmtree(target_path)
        if source_path.is_dir():
            # Move each file: moving a directory across disks aggregates errors as text, which loses ENOSPC.
            target_path.mkdir()
            for file_path in list(source_path.iterdir()):
                shutil.move(file_path, target_path)
        else:
            shutil.move(source_path, target_path)
        for written_path in (*target_path.glob("*"), target_path, target_path.parent):
            file_descriptor = os.open(written_path, os.O_RDONLY)
            try:
                os.fsync(file_descriptor)
            finally:
                os.close(file_descriptor)

    def put_atomically(self, source_path: Path, path: str) -> None:
        partial_path = f"{path}.{uuid4().hex}"
        try:
            self.put_path(source_path, partial_path)
            (self._root / partial_path).replace(self._root / path)
        finally:
            self.remove_path(partial_path)

    def open_file(self, path: str) -> BinaryIO:
        self._require_mounted()
        return (self._root / path).open("rb")

    @contextmanager
    def get_local_path(self, path: str) -> Iterator[Path]:
        self._require_mounted()
        yield self._root / path

    def list_paths(self, path: str) -> list[str]:
        if (self._root / path).is_file():
            return [path]
        # Unlike `rglob`, `os.walk` tolerates directories that are removed concurrently.
        file_paths = (
            Path(directory, file_name)
            for directory, _, file_names in os.walk(self._root / path)
            for file_name in file_names
        )
        return sorted(str(file_path.relative_to(self._root)) for file_path in file_paths)

    def remove_path(self, path: str) -> None:
        self._require_mounted()
        self._remove_if_exists(path)

    def _require_mounted(self) -> None:
        """Raise StoreError if the marker is missing: an unmounted volume would lose uploads and deletions."""
        try:
            (self._root / MARKER_PATH).stat()
        except OSError:
            raise StoreError("the store directory is not mounted") from None

    def _remove_if_exists(self, path: str) -> None:
        target_path = self._root / path
        while target_path.exists():
            with suppress(FileNotFoundError):  # another process is removing it concurrently
                shutil.rmtree(target_path) if target_path.is_dir() else target_path.unlink()
