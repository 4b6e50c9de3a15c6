"""The interface of the file store for uploads, shard outputs and results."""

import errno
import tempfile
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

MARKER_PATH = "format"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
STORE_UNAVAILABLE_ERRNO = errno.EHOSTDOWN
"""The `errno` of a `StoreError`. It identifies the error across process boundaries."""


class StoreError(OSError):
    """The store is unreachable or rejected an operation. The current job or request is not the cause."""

    def __init__(self, cause: str) -> None:
        super().__init__(STORE_UNAVAILABLE_ERRNO, f"The file store is not available ({cause}).")
        self.cause = cause

    def __str__(self) -> str:
        return str(self.strerror)


class Store(ABC):
    """A write-once file store. A path is not read until a database row references it."""

    def initialize_store(self) -> None:
        # A marker file identifies the store: S3 has no empty directories, and an unmounted volume is empty.
        if not self.list_paths(MARKER_PATH):
            self.write_bytes(MARKER_PATH, b"1\n")

    def check_available(self) -> None:
        """Raise an exception if the store is unreachable."""
        self.read_bytes(MARKER_PATH)

    def read_bytes(self, path: str) -> bytes:
        with self.open_file(path) as file:
            return file.read()

    def write_bytes(self, path: str, content: bytes) -> None:
        with tempfile.TemporaryDirectory() as temp_directory:
            (temp_path := Path(temp_directory, "content")).write_bytes(content)
            self.put_path(temp_path, path)

    @abstractmethod
    def put_path(self, source_path: Path, path: str) -> None:
        """Durably store the file or flat directory `source_path` at `path`. The source may be moved."""

    @abstractmethod
    def put_atomically(self, source_path: Path, path: str) -> None:
        """Store a file that no row references at `path`. The write is atomic, even if concurrent."""

    @abstractmethod
    def open_file(self, path: str) -> BinaryIO:
        """Open `path` as a seekable binary file for reading."""

    @abstractmethod
    def get_local_path(self, path: str) -> AbstractContextManager[Path]:
        """Return a context manager that yields `path` on the local disk, as a temporary copy if necessary."""

    @abstractmethod
    def list_paths(self, path: str) -> list[str]:
        """Return the sorted paths of the files at or below `path`. An empty `path` lists all files."""

    @abstractmethod
    def remove_path(self, path: str) -> None:
        """Remove the file or directory at `path`, if it exists."""
