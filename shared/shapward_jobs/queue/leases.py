"""State transitions of a step: ready, running under a lease, done.

Each transition first locks the job's row, and applies only to the attempt that claimed the step. A worker
whose lease was released can therefore finish its computation, but cannot commit it.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, delete, func, insert, select, update

from shapward.execution.computation import Shard, Stage
from shapward_jobs.database.engine import Database, Record
from shapward_jobs.database.schema import DatabaseTime, JobStatus, get_resource_directory, jobs, steps
from shapward_jobs.storage import garbage_collection
from shapward_jobs.webhooks import outbox

MAX_FAILED_ATTEMPTS = 3
SECOND_CLEANUP_DELAY_SECONDS = 60
"""Delay of a second cleanup: a worker may write files after its job ends, and crash before removing them."""

logger = logging.getLogger("shapward.jobs")


class LeaseLostError(Exception):
    """The step was reassigned to another attempt, or its job has ended or restarted."""


@dataclass(frozen=True)
class Lease:
    job_id: str
    step_number: int
    attempt: int
    shard: Shard | None

    @classmethod
    def from_row(cls, step: Record) -> "Lease":
        return cls(step.job_id, step.number, step.attempt, None if step.shard is None else tuple(step.shard))

    @property
    def output_path(self) -> str:
        """The store path of this attempt's output. It is unique, so attempts cannot overwrite each other."""
        attempt_name = f"{self.step_number}-{self.attempt}"
        return get_resource_directory(self.job_id) + (
            f"/result-{attempt_name}" if self.shard is None else f"/shards/{attempt_name}.npz"
        )

    @property
    def step_filter(self) -> ColumnElement[bool]:
        return and_(
            steps.c.job_id == self.job_id,
            steps.c.number == self.step_number,
            steps.c.attempt == self.attempt,
            steps.c.state == "running",
        )


def build_log_context(job_id: str) -> dict[str, Any]:
    """Return the logging `extra` argument that adds the field `job_id` to a log line."""
    return {"fields": {"job_id": job_id}}


def claim_step(
    database: Database, job_id: str, step_filter: ColumnElement[bool], worker_name: str, lease_seconds: float
) -> Lease | None:
    """Lease a ready step of `job_id` that matches `step_filter`, or return None if there is none.

    Steps that have not been published to the queue are preferred.
    """
    ready_steps_query = select(steps).where(steps.c.job_id == job_id, steps.c.state == "ready", step_filter)
    with database.begin_write(durable=False) as connection:
        _lock_job(connection, job_id)
        if not (
            step := connection.execute(
                ready_steps_query.order_by(steps.c.published_at, "number").limit(1)
            ).first()
        ):
            return None
        connection.execute(
            update(jobs).where(jobs.c.id == job_id).values(status="running", served_at=DatabaseTime())
        )
        claim_statement = (
            update(steps)
            .where(steps.c.job_id == job_id, steps.c.number == step.number)
            .values(state="running", attempt=step.attempt + 1, worker=worker_name, started_at=DatabaseTime())
            .values(leased_until=_compute_expiry(lease_seconds))
        )
        return Lease.from_row(connection.execute(claim_statement.returning(steps)).one())


def renew_lease(database: Database, lease: Lease, lease_seconds: float) -> bool:
    with database.begin_write(durable=False) as connection:
        renew_statement = (
            update(steps).where(lease.step_filter).values(leased_until=_compute_expiry(lease_seconds))
        )
        return connection.execute(renew_statement).rowcount == 1


def fetch_leased_job(database: Database, lease: Lease) -> Record:
    """Return the row of the job of `lease`. Raise `LeaseLostError` if the job has ended or restarted."""
    if not (job_rows := database.fetch_rows(select(jobs).join(steps).where(lease.step_filter))):
        raise LeaseLostError
    return job_rows[0]


def list_finished_shards(database: Database, job_id: str) -> list[Lease]:
    """Return the committed attempts of the shards in all completed stages of `job_id`, in step order."""
    job_filter = steps.c.job_id == job_id
    stage_start_query = (
        select(func.max(steps.c.number)).where(job_filter, steps.c.shard.is_(None)).correlate(None)
    )
    finished_query = select(*steps.c["job_id", "number", "attempt", "shard"]).where(
        job_filter, steps.c.number < stage_start_query.scalar_subquery(), steps.c.shard.is_not(None)
    )
    return [Lease.from_row(step) for step in database.fetch_rows(finished_query.order_by(steps.c.number))]


def commit_stage(database: Database, lease: Lease, stage: Stage) -> None:
    with _update_leased_step(database, lease, may_end_job=False, state="done") as (connection, _):
        progress = connection.execute(select(jobs.c.progress).where(jobs.c.id == lease.job_id)).scalar_one()
        progress_per_shard = max(min(float(stage.progress_fraction), 1) - progress, 0) / len(stage.shards)
        step_rows = [
            {
                "job_id": lease.job_id,
                "number": step_number,
                "shard": [int(shard_field) for shard_field in shard],
                "share": progress_per_shard,
            }
            for step_number, shard in enumerate(stage.shards, lease.step_number + 1)
        ]
        connection.execute(insert(steps), step_rows)


def commit_shard(database: Database, lease: Lease) -> None:
    """Mark the step of `lease` as done. After the last shard of a stage, insert a coordinating step."""
    with _update_leased_step(database, lease, may_end_job=False, state="done") as (connection, step):
        connection.execute(
            update(jobs).where(jobs.c.id == lease.job_id).values(progress=jobs.c.progress + step.share)
        )
        job_filter = steps.c.job_id == lease.job_id
        if not connection.execute(
            select(steps.c.number).where(job_filter, steps.c.state != "done").limit(1)
        ).first():
            max_step_number = connection.execute(
                select(func.max(steps.c.number)).where(job_filter)
            ).scalar_one()
            connection.execute(insert(steps).values(job_id=lease.job_id, number=max_step_number + 1))


def commit_result(database: Database, lease: Lease, file_names: Sequence[str], size_bytes: int) -> None:
    with _update_leased_step(database, lease, state="done") as (connection, _):
        end_job(
            connection,
            lease.job_id,
            "successful",
            progress=1,
            path=lease.output_path,
            files=file_names,
            size=size_bytes,
        )


def fail_job(database: Database, lease: Lease, encrypted_error: str) -> None:
    """Mark the job of `lease` as failed. `encrypted_error` is the output of `records.encrypt_job_error`."""
    with _update_leased_step(database, lease, state="done") as (connection, _):
        end_job(connection, lease.job_id, "failed", refusal=encrypted_error)


def restart_job(database: Database, lease: Lease, encrypted_fields: str) -> None:
    """Replace all steps of the job of `lease` with one coordinating step, and delete their outputs.

    `encrypted_fields` is the output of `records.encrypt_job_spec`. Step numbers are not reused, so no
    earlier lease or output path matches a new step, and only the first of concurrent calls succeeds.
    """
    with _update_leased_step(database, lease, state="done") as (connection, _):
        deleted_steps = connection.execute(
            delete(steps).where(steps.c.job_id == lease.job_id).returning(steps)
        ).all()
        for step in deleted_steps:
            if step.attempt:
                garbage_collection.schedule_deletion(connection, Lease.from_row(step).output_path)
        next_step_number = max(step.number for step in deleted_steps) + 1
        connection.execute(insert(steps).values(job_id=lease.job_id, number=next_step_number))
        connection.execute(
            update(jobs).where(jobs.c.id == lease.job_id).values(sealed=encrypted_fields, progress=0)
        )


def release_lease(database: Database, lease: Lease, failure_reason: str | None) -> None:
    """Return the step of `lease` to the ready state.

    The attempt counts as failed unless `failure_reason` is None. The job fails at `MAX_FAILED_ATTEMPTS`.
    """
    column_values: dict[str, Any] = {
        "state": "ready",
        "published_at": 0,
        "losses": steps.c.losses + int(failure_reason is not None),
    }
    with _update_leased_step(database, lease, **column_values) as (connection, step):
        garbage_collection.schedule_deletion(connection, lease.output_path)
        if failure_reason:
            message = "Job %s failed attempt %d of step %d: %s."
            logger.warning(
                message,
                lease.job_id,
                step.attempt,
                step.number,
                failure_reason,
                extra=build_log_context(lease.job_id),
            )
        if step.losses >= MAX_FAILED_ATTEMPTS:
            error_message = (
                f"Step {step.number} of the job failed {MAX_FAILED_ATTEMPTS} times. Last failure: "
                f"{failure_reason}."
            )
            end_job(connection, lease.job_id, "failed", fault=error_message)


def end_job(connection: Connection, job_id: str, status: JobStatus, **column_values: Any) -> None:
    """Set the final `status` of `job_id`, delete its steps, and schedule file cleanup and webhook messages.

    The caller must hold the job's row lock.
    """
    connection.execute(
        update(jobs)
        .where(jobs.c.id == job_id)
        .values(status=status, finished_at=DatabaseTime(), **column_values)
    )
    connection.execute(delete(steps).where(steps.c.job_id == job_id))
    cleanup_path = get_resource_directory(job_id) + ("/shards" if status == "successful" else "")
    for delay_seconds in (0, SECOND_CLEANUP_DELAY_SECONDS):
        garbage_collection.schedule_deletion(connection, cleanup_path, delay_seconds)
    outbox.enqueue_job_messages(connection, job_id)
    logger.info("Job %s ended: %s.", job_id, status, extra=build_log_context(job_id))


def _compute_expiry(lease_seconds: float) -> ColumnElement[float]:
    # Extend the lease after each failed attempt, so a step that only delays its heartbeat can still finish.
    return DatabaseTime() + lease_seconds * (1 + 3 * steps.c.losses)


def _lock_job(connection: Connection, job_id: str) -> None:
    connection.execute(select(jobs.c.id).where(jobs.c.id == job_id).with_for_update())


@contextmanager
def _update_leased_step(
    database: Database, lease: Lease, *, may_end_job: bool = True, **column_values: Any
) -> Iterator[tuple[Connection, Record]]:
    # A step commit lost in a power failure is rerun. Ending a job deletes files, so it must be durable.
    with database.begin_write(durable=may_end_job) as connection:
        _lock_job(connection, lease.job_id)
        step = connection.execute(
            update(steps).where(lease.step_filter).values(**column_values).returning(steps)
        ).first()
        if not step:
            raise LeaseLostError
        yield connection, step
