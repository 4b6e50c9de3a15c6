"""Reconcile step leases, the queue and the file store with the database, to recover from crashes."""

import logging
import time
from collections import Counter
from contextlib import suppress
from typing import Protocol

from sqlalchemy import select

from shapward_jobs.backend import Backend
from shapward_jobs.database.engine import Record
from shapward_jobs.database.schema import DatabaseTime, steps
from shapward_jobs.queue import leases
from shapward_jobs.queue.dispatch import dispatch_ready_steps
from shapward_jobs.queue.leases import Lease, LeaseLostError
from shapward_jobs.runtime.periodic import OutageLogger, PeriodicTask
from shapward_jobs.runtime.temp_directories import remove_stale_temp_directories
from shapward_jobs.storage import garbage_collection

INTERVAL_SECONDS = 1.0
REMOTE_WORKER_GRACE_SECONDS = 3.0
"""Extra delay before releasing a remote worker's overdue step: only its supervisor can kill the process."""

logger = logging.getLogger("shapward.supervisor")


class WorkerPool(Protocol):
    """The worker processes of the local supervisor."""

    def get_worker_names(self) -> set[str]: ...

    def request_restart(self, worker_name: str) -> None: ...


class Reconciler:
    def __init__(self, backend: Backend, worker_pool: WorkerPool) -> None:
        self._backend, self._settings, self._worker_pool = backend, backend.settings, worker_pool
        self._exit_reasons: dict[str, str | None] = {}  # by worker name, until its steps are released
        self._outage_logger = OutageLogger(logger)
        self._lease_grace_deadline = 0.0
        self._loop = PeriodicTask("Reconciling", self.reconcile_state, INTERVAL_SECONDS, logger)

    def record_worker_exit(self, worker_name: str, failure_reason: str | None) -> None:
        """Record that `worker_name` exited. With `failure_reason=None`, no failed attempt is counted."""
        self._exit_reasons[worker_name] = failure_reason
        self._loop.trigger_run()

    def run_until_stopped(self) -> None:
        self._loop.run_until_stopped()
        self._outage_logger.try_task("Releasing steps", self._release_steps)
        self._outage_logger.try_task("Removing temporary files", self._remove_stale_temp_directories)

    def stop_loop(self) -> None:
        self._loop.stop_loop()

    def reconcile_state(self) -> None:
        if self._outage_logger.try_task("Releasing steps", self._release_steps):
            self._outage_logger.try_task(
                "Updating the liveness file", (self._settings.data_dir / "alive").touch
            )
        else:
            # Leases cannot be renewed while the database is unavailable or full, so postpone their expiry.
            self._lease_grace_deadline = time.monotonic() + self._settings.lease_seconds
        # Without local workers there may be no consumer, and republished messages would accumulate.
        if self._worker_pool.get_worker_names():
            dispatch_ready_steps(self._backend)
        self._outage_logger.try_task("Removing temporary files", self._remove_stale_temp_directories)
        self._outage_logger.try_task(
            "Removing discarded files", lambda: garbage_collection.collect_garbage(self._backend)
        )
        self._outage_logger.try_task("Pruning the queue", self._backend.broker.prune_consumed_messages)

    def _remove_stale_temp_directories(self) -> None:
        remove_stale_temp_directories(self._settings.data_dir)

    def _release_steps(self) -> None:
        """Release steps whose worker exited, lease expired or timeout elapsed.

        In the last two cases, also restart the worker if it is local.
        """
        exit_reasons, local_workers = self._exit_reasons.copy(), self._worker_pool.get_worker_names()
        running_steps = self._backend.database.fetch_rows(
            select(steps, DatabaseTime().label("now")).where(steps.c.state == "running")
        )
        step_counts = Counter(step.worker for step in running_steps)
        for step in running_steps:
            if step.worker in exit_reasons:
                # If the process ran two steps, the cause is ambiguous. Each is retried in isolation.
                failure_reason = exit_reasons[step.worker] if step_counts[step.worker] == 1 else None
            elif not (
                failure_reason := self._get_timeout_reason(
                    step, 0 if step.worker in local_workers else REMOTE_WORKER_GRACE_SECONDS
                )
            ):
                continue
            elif step.worker in local_workers:
                self._worker_pool.request_restart(step.worker)
            with suppress(LeaseLostError):
                leases.release_lease(self._backend.database, Lease.from_row(step), failure_reason)
        for worker_name in exit_reasons:
            del self._exit_reasons[worker_name]

    def _get_timeout_reason(self, step: Record, grace_seconds: float) -> str | None:
        if step.leased_until + grace_seconds < step.now and time.monotonic() > self._lease_grace_deadline:
            return "the lease expired without a worker heartbeat"
        if step.now - step.started_at - grace_seconds > (timeout_seconds := self._settings.step_seconds):
            return f"the step exceeded the timeout of {timeout_seconds:g} seconds (SHAPWARD_STEP_SECONDS)"
        return None
