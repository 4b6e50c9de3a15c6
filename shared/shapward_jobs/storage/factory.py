"""Select the file store implementation from `store_url`."""

from pathlib import Path

from shapward.errors import OptionError
from shapward_jobs.settings import Settings
from shapward_jobs.storage.base import Store
from shapward_jobs.storage.local import LocalStore


def open_store(settings: Settings) -> Store:
    url = settings.store_url or str(settings.data_dir / "files")
    if url.startswith("s3://"):
        from shapward_jobs.storage.s3 import S3Store

        return S3Store(url)
    if not (root_directory := Path(url.removeprefix("file://"))).is_absolute():
        raise OptionError("store_url must be an s3:// URL or the absolute path of a directory.")
    return LocalStore(root_directory)
