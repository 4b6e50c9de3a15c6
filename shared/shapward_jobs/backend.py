"""A container for the database, the file store and the message broker of one service."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from shapward.errors import ServiceError
from shapward_jobs.database import schema
from shapward_jobs.database.engine import Database
from shapward_jobs.queue.broker import Broker
from shapward_jobs.settings import Settings
from shapward_jobs.storage.encryption import RecordCipher
from shapward_jobs.storage.factory import open_store
from shapward_jobs.tenants.api_keys import create_key


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        sqlite_url = f"sqlite:///{quote(str(settings.data_dir))}/shapward.db"
        self.database = Database(settings.database_url or sqlite_url)
        self.store = open_store(settings)
        self.record_cipher = RecordCipher(self.store)
        self.broker = Broker(settings)

    @property
    def key_file(self) -> Path:
        return self.settings.data_dir / "api-key"

    def initialize_storage(self, *, create_initial_key: bool = False) -> None:
        """Create or upgrade the data directory, queue, database and store, and set the umask to 0o077.

        With `create_initial_key`, write an admin API key to `key_file` if the database has no keys.
        """
        os.umask(0o077)
        data_directory = self.settings.data_dir
        data_directory.mkdir(parents=True, exist_ok=True)
        # Restrict permissions only if the directory is empty and this user owns it.
        if {path.name for path in data_directory.iterdir()} <= {"lost+found"}:
            with suppress(PermissionError):
                data_directory.chmod(0o700)
        with (data_directory / "install.lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            self.broker.create_queue()
            try:
                with self.database.begin_migration() as connection:
                    # If uploads exist, a missing store is misconfigured or unmounted, so do not create it.
                    if not connection.execute(select(schema.uploads).limit(1)).first():
                        self.store.initialize_store()
                    if create_initial_key and not connection.execute(select(schema.keys).limit(1)).first():
                        api_key = create_key(connection, "default", "admin", "The first key")
                        self.key_file.write_text(api_key + "\n")
            except DBAPIError as error:
                raise ServiceError(f"Cannot open the database (database_url): {error.orig}") from None
