"""Check that the file store matches the database. A process with the wrong store would fail every job."""

from sqlalchemy import select

from shapward_jobs.backend import Backend
from shapward_jobs.database.schema import uploads
from shapward_jobs.storage.base import StoreError
from shapward_jobs.storage.encryption import get_data_key_path

_REMEDY_MESSAGE = (
    "Set the same SHAPWARD_STORE_URL for every service process, and check that the volume is mounted"
)
_SAMPLE_SIZE = 5


def check_store_matches_database(backend: Backend) -> None:
    """Raise an exception if the store is unavailable or lacks the data keys of the database's uploads.

    A mismatch cannot be detected before the first upload.
    """
    upload_ids = [
        row.id for row in backend.database.fetch_rows(select(uploads.c.id).order_by("id").limit(_SAMPLE_SIZE))
    ]
    has_data_key = any(backend.store.list_paths(get_data_key_path(upload_id)) for upload_id in upload_ids)
    # Query again, because the sampled uploads may have been deleted concurrently.
    if not has_data_key and backend.database.fetch_rows(
        select(uploads.c.id).where(uploads.c.id.in_(upload_ids))
    ):
        raise StoreError(f"it does not contain the uploads that the database references. {_REMEDY_MESSAGE}")
    backend.store.check_available()
