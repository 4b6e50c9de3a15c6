"""The Celery app. A message contains only a job id and a step number; step state is in the database."""

import sqlite3
from contextlib import closing
from typing import Any
from urllib.parse import quote

from celery import Celery
from kombu.transport import sqlalchemy as sql_transport

from shapward.errors import OptionError
from shapward_jobs.settings import Settings

QUEUE_NAME = "shapward"
RUN_STEP_TASK_NAME = "shapward.run_step"

# As a transport option, `polling_interval` would be forwarded to `create_engine`, which rejects it.
sql_transport.Transport.polling_interval = 0.05


class _QueueConnection(sqlite3.Connection):
    """A SQLite connection that does not fsync on commit. Lost messages are republished."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.execute("PRAGMA synchronous=NORMAL")


class Broker:
    def __init__(self, settings: Settings) -> None:
        self._sqlite_path = None if settings.broker_url else settings.data_dir / "queue.db"
        transport_options: dict[str, Any]
        if not (url := settings.broker_url):
            url = f"sqla+sqlite:///{quote(str(self._sqlite_path))}"
            transport_options = {"connect_args": {"timeout": 30, "factory": _QueueConnection}}
        elif url.startswith(("redis://", "rediss://", "redis+socket://")):
            transport_options = {
                "visibility_timeout": 2 * settings.step_seconds,
                "socket_connect_timeout": 2,
                "socket_timeout": 5,
            }
        else:
            raise OptionError("broker_url must be a redis:// or rediss:// URL.")
        if url.startswith("rediss://") and "ssl_cert_reqs=" not in url:
            # By default kombu skips certificate verification, and would send the password to any server.
            url += ("&" if "?" in url else "?") + "ssl_cert_reqs=required"
        self.app = Celery("shapward", set_as_current=False)
        self.app.conf.update(
            broker_url=url,
            # Fail immediately if the broker is unavailable: the reconciler republishes the message.
            broker_transport_options={**transport_options, "max_retries": 0},
            task_publish_retry=False,
            broker_connection_retry_on_startup=True,
            broker_connection_max_retries=None,
            accept_content=["json"],
            task_default_queue=QUEUE_NAME,
            task_ignore_result=True,
            # These two options prevent a busy worker from prefetching messages that an idle one could run.
            task_acks_late=True,
            worker_prefetch_multiplier=1,
            worker_hijack_root_logger=False,
            worker_redirect_stdouts=False,
        )

    def create_queue(self) -> None:
        """Create the SQLite queue in advance, to avoid a race between workers that start concurrently."""
        if self._sqlite_path:
            self._execute_sql("PRAGMA journal_mode=WAL")
            self.check_connection()

    def check_connection(self) -> None:
        """Raise an exception if the broker is unreachable."""
        with self.app.connection_for_write() as connection:
            self.app.amqp.queues[QUEUE_NAME](connection.default_channel).declare()

    def publish_step(self, job_id: str, step_number: int) -> None:
        self.app.send_task(RUN_STEP_TASK_NAME, (job_id, step_number))

    def prune_consumed_messages(self) -> None:
        """Delete consumed messages from the SQLite queue. kombu retains them, which slows every poll."""
        if self._sqlite_path:
            self._execute_sql("DELETE FROM kombu_message WHERE NOT visible")

    def _execute_sql(self, statement: str) -> None:
        with closing(
            _QueueConnection(str(self._sqlite_path), timeout=30, isolation_level=None)
        ) as connection:
            connection.execute(statement)
