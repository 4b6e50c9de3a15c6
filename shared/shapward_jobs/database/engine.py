"""Connections, transactions and migrations for SQLite and PostgreSQL."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Executable, Row, create_engine, event, func, make_url, select
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError

from shapward.errors import OptionError, ServiceError

Record = Row[*tuple[Any, ...]]

# Without TCP keepalives, a query to an unreachable host would block for hours.
_POSTGRESQL_CONNECT_ARGS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 25_000,
    "client_encoding": "utf8",  # otherwise a database created with the C locale returns bytes for text
}
_DISABLE_IDLE_TIMEOUT_SQL = "SET LOCAL idle_in_transaction_session_timeout = 0"
_DISK_FULL_CODES = ("SQLITE_FULL", "SQLITE_IOERR_SHMSIZE", "53100")


class DatabaseFullError(OSError):
    """An OSError with `errno` ENOSPC, so callers handle a full database and a full file store identically."""


class Database:
    def __init__(self, url: str) -> None:
        try:
            parsed_url = make_url(url)
        except (ArgumentError, ValueError):
            parsed_url = make_url("unknown://")
        self._is_sqlite = parsed_url.drivername == "sqlite"
        if parsed_url.get_backend_name() in ("postgres", "postgresql"):
            parsed_url = parsed_url.set(drivername="postgresql+psycopg")
        elif not self._is_sqlite:
            raise OptionError("database_url must be a postgresql:// or sqlite:/// URL.")
        self.engine = create_engine(
            parsed_url,
            hide_parameters=True,
            pool_pre_ping=not self._is_sqlite,
            # Autocommit saves two round trips per single query. SQLite's driver already omits BEGIN on reads.
            isolation_level=None if self._is_sqlite else "AUTOCOMMIT",
            pool_size=10,
            max_overflow=5,
            connect_args={"timeout": 30} if self._is_sqlite else _POSTGRESQL_CONNECT_ARGS,
        )
        event.listen(self.engine, "connect", _set_up_sqlite if self._is_sqlite else _set_up_postgresql)
        event.listen(self.engine, "handle_error", _translate_disk_full_error)

    def fetch_rows(self, query: Executable) -> Sequence[Record]:
        with self.engine.connect() as connection:
            return connection.execute(query).all()

    @contextmanager
    def begin_write(self, *, durable: bool = True) -> Iterator[Connection]:
        """Open a write transaction. SQLite has no row locks, so it acquires the write lock immediately.

        With `durable=False`, SQLite does not fsync on commit, and a power failure may lose the transaction.
        """
        with self._begin_transaction("READ COMMITTED") as connection:
            if self._is_sqlite:
                connection.exec_driver_sql(f"PRAGMA synchronous={'FULL' if durable else 'NORMAL'}")
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def begin_snapshot(self) -> Iterator[Connection]:
        """Open a read transaction that sees one consistent snapshot and blocks no writer."""
        with self._begin_transaction("REPEATABLE READ") as connection:
            connection.exec_driver_sql("BEGIN" if self._is_sqlite else _DISABLE_IDLE_TIMEOUT_SQL)
            yield connection

    @contextmanager
    def _begin_transaction(self, isolation_level: str) -> Iterator[Connection]:
        with self.engine.connect() as connection:
            if not self._is_sqlite:
                connection.execution_options(isolation_level=isolation_level)
            with connection.begin():
                yield connection

    @contextmanager
    def begin_migration(self) -> Iterator[Connection]:
        """Upgrade the schema and yield the open transaction. Other migrations block until it ends."""
        from alembic import command, config, util

        with self.begin_write() as connection:
            if not self._is_sqlite:
                connection.exec_driver_sql(_DISABLE_IDLE_TIMEOUT_SQL)
            acquire_advisory_lock(connection, "\tmigration")
            alembic_config = config.Config(attributes={"connection": connection})
            migrations_directory = Path(__file__).with_name("migrations")
            alembic_config.set_main_option("script_location", str(migrations_directory).replace("%", "%%"))
            try:
                command.upgrade(alembic_config, "head")
            except util.CommandError:
                raise ServiceError(
                    "The database has an unknown schema revision from a newer Shapward. Upgrade Shapward."
                ) from None
            yield connection


def acquire_advisory_lock(connection: Connection, lock_name: str) -> None:
    """Lock `lock_name` until the transaction ends. This is a no-op on SQLite, which has a single writer."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(lock_name, 0))))


def _translate_disk_full_error(context: ExceptionContext) -> None:
    error = context.original_exception
    if getattr(error, "sqlite_errorname", getattr(error, "sqlstate", None)) in _DISK_FULL_CODES:
        raise DatabaseFullError(errno.ENOSPC, "The database's disk is full")


def _set_up_sqlite(connection: Any, _: Any) -> None:
    # secure_delete overwrites deleted rows: column names, categories and error messages are patient data.
    for pragma in ("journal_mode=WAL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _set_up_postgresql(connection: Any, _: Any) -> None:
    # The timeout releases the row locks of a process that is suspended inside a transaction.
    connection.execute("SET idle_in_transaction_session_timeout = '10s'")
    connection.commit()
