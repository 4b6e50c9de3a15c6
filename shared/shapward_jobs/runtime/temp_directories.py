"""Per-process temporary directories inside the data directory."""

import fcntl
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


def remove_stale_temp_directories(data_dir: Path) -> None:
    """Remove the temporary directories in `data_dir` that are not locked by a running process."""
    for temp_directory in (data_dir / "scratch").glob("*"):
        with suppress(BlockingIOError, FileNotFoundError), (temp_directory / "lock").open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(temp_directory, ignore_errors=True)


def set_up_temp_directory(data_dir: Path) -> None:
    """Create and lock this process's temporary directory inside `data_dir`, as it stores patient data."""
    (data_dir / "scratch").mkdir(exist_ok=True)
    temp_directory = Path(tempfile.mkdtemp(dir=data_dir / "scratch"))
    lock_descriptor, lock_path = tempfile.mkstemp(dir=temp_directory)
    fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
    # Rename after locking, so that `remove_stale_temp_directories` never finds the file unlocked.
    Path(lock_path).rename(temp_directory / "lock")
    tempfile.tempdir = os.environ["TMPDIR"] = str(temp_directory)
