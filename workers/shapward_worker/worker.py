"""Handle a queue message: claim the step, run it with the library, and commit the output."""

import logging
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from packaging.version import Version
from sqlalchemy import ColumnElement, true
from sqlalchemy.exc import OperationalError, SQLAlchemyError

from shapward.errors import ServiceError, ShapwardError
from shapward.execution.computation import FinishedShards
from shapward.reports.file_names import HTML_FILE_NAME, PDF_FILE_NAME
from shapward.reports.reportable_result import ReportableResult
from shapward_jobs.backend import Backend
from shapward_jobs.database.engine import DatabaseFullError
from shapward_jobs.database.records import StoredJob, encrypt_job_error, encrypt_job_spec
from shapward_jobs.database.schema import steps
from shapward_jobs.job_spec import RELEASE_VERSION, JobSpec
from shapward_jobs.queue import leases
from shapward_jobs.queue.dispatch import dispatch_ready_steps
from shapward_jobs.queue.leases import Lease, LeaseLostError, build_log_context
from shapward_jobs.runtime.periodic import PeriodicTask
from shapward_jobs.runtime.processes import RESTART_EXIT_CODE
from shapward_jobs.storage import garbage_collection
from shapward_jobs.storage.base import DISK_FULL_ERRNOS, StoreError
from shapward_jobs.store_consistency import check_store_matches_database
from shapward_worker.computation_cache import ComputationCache
from shapward_worker.shard_outputs import save_arrays

TIME_SLICE_SECONDS = 1.0
"""How long a worker runs steps of one job before polling the queue, so short steps need no message each."""

LOST_LEASE_TIMEOUT_SECONDS = 10.0
"""Kernels cannot be interrupted, so the process exits if a step runs this long after losing its lease."""

RETRY_DELAY_SECONDS = 1.0
"""The delay before retrying after a disk, database or file store error."""

logger = logging.getLogger("shapward.worker")


class Worker:
    """Runs job steps. The heartbeat thread renews leases while the worker is used as a context manager."""

    def __init__(self, backend: Backend, name: str, time_slice_seconds: float = TIME_SLICE_SECONDS) -> None:
        self._backend, self._database, self.name = backend, backend.database, name
        self._lease_seconds, self._time_slice_seconds = backend.settings.lease_seconds, time_slice_seconds
        self._computation_cache = ComputationCache(backend)
        self._busy_lock = threading.Lock()
        self._heartbeat = PeriodicTask("Heartbeat", self._send_heartbeat, self._lease_seconds / 5, logger)
        self._lease_lost_at: dict[Lease, float] = {}
        self._lease: Lease | None = None
        self._time_slice_start = 0.0

    def __enter__(self) -> Self:
        self._heartbeat.start_thread()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.stop_loop()

    def handle_message(self, job_id: str, step_number: int) -> None:
        try:
            with self._busy_lock:
                self._run_time_slice(job_id, step_number)
                self._computation_cache.evict_ended_jobs()
            garbage_collection.collect_garbage(self._backend, [job_id])
        except Exception:
            # Catch here, or Celery would log the exception message. A leased step is retried on expiry.
            logger.exception("Handling a message for job %s failed.", job_id, extra=build_log_context(job_id))
        finally:
            self._lease = None
        dispatch_ready_steps(self._backend)

    def get_busy_seconds(self) -> float:
        return time.monotonic() - self._time_slice_start if self._lease else 0

    def _run_time_slice(self, job_id: str, step_number: int) -> None:
        self._time_slice_start = time.monotonic()
        step_filter: ColumnElement[bool] = steps.c.number == step_number
        while lease := leases.claim_step(self._database, job_id, step_filter, self.name, self._lease_seconds):
            self._lease = lease
            if lease.step_number == 0:
                logger.info("Job %s started on %s.", job_id, self.name, extra=build_log_context(job_id))
            dispatch_ready_steps(self._backend)
            try:
                self._attempt_step(lease)
            except LeaseLostError:
                self._backend.store.remove_path(lease.output_path)
                return
            except Exception as error:
                self._handle_step_error(lease, error)
                return
            # Run a coordinating step even after the time slice ends, because it blocks the entire job.
            step_filter = (
                true() if self.get_busy_seconds() < self._time_slice_seconds else steps.c.shard.is_(None)
            )

    def _attempt_step(self, lease: Lease) -> None:
        # Read the job for every step: another release may have restarted it since it was cached.
        job = StoredJob.from_row(leases.fetch_leased_job(self._database, lease), self._backend.record_cipher)
        try:
            if job.spec.release == RELEASE_VERSION:
                self._run_step(lease, job.spec)
            else:
                self._upgrade_job(lease, job)
        except ShapwardError as error:
            leases.fail_job(
                self._database, lease, encrypt_job_error(self._backend.record_cipher, lease.job_id, error)
            )

    def _upgrade_job(self, lease: Lease, job: StoredJob) -> None:
        """Restart `job` under this release, whose shards may differ. Raise `ServiceError` if it is newer."""
        if Version(job.spec.release) > Version(RELEASE_VERSION):
            raise ServiceError(
                f"The job requires Shapward {job.spec.release}, but the worker runs {RELEASE_VERSION}. "
                "Upgrade all workers, and resubmit the job."
            )
        job_spec = job.spec.model_copy(update={"release": RELEASE_VERSION})
        leases.restart_job(
            self._database, lease, encrypt_job_spec(self._backend.record_cipher, job, job_spec)
        )
        logger.info(
            "Job %s of release %s restarted.", job.id, job.spec.release, extra=build_log_context(job.id)
        )

    def _handle_step_error(self, lease: Lease, error: Exception) -> None:
        """Release `lease` after `error`. An outage is not a failed attempt; block until it ends."""
        is_store_unavailable = (
            isinstance(error, StoreError | FileNotFoundError) and not self._is_store_available()
        )
        is_outage = is_store_unavailable or isinstance(error, OperationalError | DatabaseFullError)
        failure_reason = None if is_outage else _describe_failure(error)
        if isinstance(error, StoreError) or _is_disk_full_error(error):
            time.sleep(RETRY_DELAY_SECONDS)
        try:
            self._release_with_retry(lease, failure_reason)
        except LeaseLostError:
            # After a database error the commit may have succeeded, so the output must be retained.
            if not isinstance(error, SQLAlchemyError):
                self._backend.store.remove_path(lease.output_path)
            return
        self._lease = None
        logged_reason = failure_reason or (
            "the file store was unavailable or did not match the database"
            if is_store_unavailable
            else "the database was unavailable or full"
        )
        logger.error(
            "Step %d stopped: %s.",
            lease.step_number,
            logged_reason,
            exc_info=error,
            extra=build_log_context(lease.job_id),
        )
        while is_store_unavailable and not self._is_store_available():
            time.sleep(RETRY_DELAY_SECONDS)

    def _release_with_retry(self, lease: Lease, failure_reason: str | None) -> None:
        while True:
            with suppress(OperationalError, OSError):
                return leases.release_lease(self._database, lease, failure_reason)
            time.sleep(RETRY_DELAY_SECONDS)

    def _is_store_available(self) -> bool:
        with suppress(OSError, OperationalError):
            check_store_matches_database(self._backend)
            return True
        return False

    def _run_step(self, lease: Lease, job_spec: JobSpec) -> None:
        store = self._backend.store
        computation, output_cache = self._computation_cache.get_or_prepare(lease.job_id, job_spec)

        def load_finished_shards() -> FinishedShards:
            shard_leases = leases.list_finished_shards(self._database, lease.job_id)
            return [
                (shard_lease.shard or (), output_cache.get_arrays(shard_lease.output_path))
                for shard_lease in shard_leases
            ]

        if lease.shard is not None:
            save_arrays(
                store, lease.output_path, computation.run_shard_with_inputs(lease.shard, load_finished_shards)
            )
            leases.commit_shard(self._database, lease)
            return
        finished_shards = load_finished_shards()
        if (stage := computation.plan_stage(finished_shards)).shards:
            leases.commit_stage(self._database, lease, stage)
            return
        with tempfile.TemporaryDirectory() as temp_directory:
            result = computation.merge_shards(finished_shards)
            result.save(result_directory := Path(temp_directory, "result"))
            file_names = sorted(
                [*(file.name for file in result_directory.iterdir()), *_list_report_files(result, lease)]
            )
            size_bytes = sum(file.stat().st_size for file in result_directory.iterdir())
            store.put_path(result_directory, lease.output_path)
        leases.commit_result(self._database, lease, file_names, size_bytes)

    def _send_heartbeat(self) -> None:
        if (lease := self._lease) and not leases.renew_lease(self._database, lease, self._lease_seconds):
            self._lease_lost_at = {lease: self._lease_lost_at.get(lease, time.monotonic())}
            if time.monotonic() - self._lease_lost_at[lease] > LOST_LEASE_TIMEOUT_SECONDS:
                logger.info(
                    "Restarting: the running step lost its lease.", extra=build_log_context(lease.job_id)
                )
                os._exit(RESTART_EXIT_CODE)
        self._evict_if_idle()

    def _evict_if_idle(self) -> None:
        """Evict ended jobs and deleted models from the cache, unless a step is running."""
        if self._busy_lock.acquire(blocking=False):
            try:
                self._computation_cache.evict_ended_jobs()
                self._computation_cache.evict_deleted_models()
            finally:
                self._busy_lock.release()


def _list_report_files(result: ReportableResult, lease: Lease) -> list[str]:
    """Return the report file names of `result`. The gateway renders the files on their first request."""
    try:
        return result.report().files
    except Exception:
        logger.exception(
            "Building the report failed; the result is saved.", extra=build_log_context(lease.job_id)
        )
        return [HTML_FILE_NAME, PDF_FILE_NAME]


def _is_disk_full_error(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in DISK_FULL_ERRNOS


def _describe_failure(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "the step ran out of memory"
    if _is_disk_full_error(error):
        return "the disk was full"
    if isinstance(error, StoreError):
        return f"the file store rejected a request ({error.cause})"
    if isinstance(error, FileNotFoundError):
        return "a file was missing from the store"
    return f"the step raised {type(error).__name__} (see the traceback in the worker log)"
