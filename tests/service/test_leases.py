"""Leases, retries and fair scheduling on both databases, with a test computation and in-process workers."""

import errno
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select, text, true, update

from shapward.errors import ServiceError, TableError
from shapward.execution.computation import Computation, Stage
from shapward_jobs.backend import Backend
from shapward_jobs.database import schema
from shapward_jobs.database.engine import DatabaseFullError
from shapward_jobs.job_spec import RELEASE_VERSION, JobSpec, StoredInput
from shapward_jobs.queue import dispatch, leases
from shapward_jobs.runtime.input_loader import InputLoader
from shapward_jobs.runtime.logging_config import JsonFormatter
from shapward_jobs.settings import Settings
from shapward_jobs.storage import garbage_collection
from shapward_jobs.storage.base import StoreError
from shapward_jobs.tenants.repository import TenantRepository
from shapward_worker import reconciler, shard_outputs, worker
from shapward_worker.supervisor import Supervisor
from shapward_worker.worker import Worker
from tests.service.conftest import STACKS
from tests.support.service import wait_until

INJECTED_ERRORS = {
    "bug": ValueError("cell 'Jane Roe'"),
    "disk": OSError(errno.ENOSPC, "full"),
    "refusal": TableError("Column 'x' is constant."),
}


class SquaresComputation(Computation):
    """A computation that squares consecutive integers in two stages of `shards_per_stage` shards."""

    def __init__(self, shards_per_stage=3, fault=None):
        self.shards_per_stage, self.fault = shards_per_stage, fault

    def plan_stage(self, finished_shards):
        completed_count = len(finished_shards)
        return Stage(
            [(completed_count + i,) for i in range(self.shards_per_stage)]
            if completed_count < 2 * self.shards_per_stage
            else [],
            completed_count / 12 + 0.5,
        )

    def run_shard(self, shard):
        if self.fault and shard == (1,):
            raise INJECTED_ERRORS[self.fault]
        return {"square": np.array(shard) ** 2}

    def merge_shards(self, finished_shards):
        squares = [int(arrays["square"][0]) for _, arrays in finished_shards]
        return SimpleNamespace(
            save=lambda directory: directory.mkdir() or np.savetxt(directory / "squares.txt", squares)
        )


@pytest.fixture(params=STACKS)
def backend(request, tmp_path, monkeypatch, stack_factory):
    """Yield a backend whose broker appends messages to `backend.published_messages`."""
    urls = stack_factory(request.param)
    monkeypatch.setattr(worker, "RETRY_DELAY_SECONDS", 0.01)
    monkeypatch.setattr("os.umask", lambda _: None)
    backend = Backend(Settings(data_dir=tmp_path / "data", **urls))
    backend.initialize_storage()
    backend.published_messages = []
    monkeypatch.setattr(
        backend.broker, "publish_step", lambda *message: backend.published_messages.append(message)
    )
    monkeypatch.setattr(
        InputLoader, "prepare_computation", lambda _, job_spec: SquaresComputation(**job_spec.options)
    )
    yield backend
    backend.database.engine.dispose()


def submit_job(backend, tenant="a", release=RELEASE_VERSION, **options):
    table_path = backend.settings.data_dir / "table"
    table_path.write_text("x")
    dataset = TenantRepository(backend, tenant).add_upload("dataset", table_path, {}, {})
    job_spec = JobSpec(
        release=release,
        kind="toy",
        options=options,
        inputs={"data": StoredInput(id=dataset.id, path=dataset.path)},
    )
    return TenantRepository(backend, tenant).submit_job(job_spec).id


def build_reconciler(backend, *worker_names):
    """Return a reconciler that supervises `worker_names`, and the list that records its restart requests."""
    restart_requests = []
    worker_pool = SimpleNamespace(
        get_worker_names=lambda: set(worker_names), request_restart=restart_requests.append
    )
    return reconciler.Reconciler(backend, worker_pool), restart_requests


def drain_queue(backend, time_slice_seconds=1):
    """Process the queued messages in FIFO order and return the job id of each."""
    queue_worker, served_job_ids = Worker(backend, "worker", time_slice_seconds), []
    while backend.published_messages:
        served_job_ids.append(backend.published_messages[0][0])
        queue_worker.handle_message(*backend.published_messages.pop(0))
    return served_job_ids


def read_squares(backend, job_id):
    with backend.store.get_local_path(
        TenantRepository(backend, "a").get_resource("job", job_id).path
    ) as directory:
        return np.loadtxt(directory / "squares.txt").tolist()


def claim_task(backend, job_id, lease_seconds=60):
    return leases.claim_step(backend.database, job_id, true(), "other", lease_seconds)


def test_migrations_match_schema(backend):
    with backend.database.begin_migration() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []


def test_write_is_atomic_and_snapshot_is_isolated(backend):
    database, garbage_query = backend.database, select(schema.garbage.c.path)
    with pytest.raises(KeyError), database.begin_write() as connection:
        garbage_collection.schedule_deletion(connection, "undone")
        raise KeyError
    with database.begin_snapshot() as snapshot:
        assert snapshot.scalars(garbage_query).all() == []
        with database.begin_write() as connection:
            garbage_collection.schedule_deletion(connection, "later")
        assert snapshot.scalars(garbage_query).all() == []
    assert database.fetch_rows(garbage_query) == [("later",)]


def test_rejects_newer_database_revision(backend):
    with backend.database.begin_write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = 'future'"))
    with pytest.raises(ServiceError, match="newer"):
        backend.initialize_storage()


def start_job_of_earlier_release(backend):
    """Return a job whose first shard is committed with an incompatible output, and that output's path."""
    job_id = submit_job(backend, release="0.0.9")
    leases.commit_stage(backend.database, claim_task(backend, job_id), Stage([(7,)] * 5, 0.9))
    lease = claim_task(backend, job_id)
    shard_outputs.save_arrays(backend.store, lease.output_path, {"square": np.array([-1])})
    leases.commit_shard(backend.database, lease)
    return job_id, lease.output_path


def test_job_of_earlier_release_restarts_without_its_shards(backend):
    job_id, output_path = start_job_of_earlier_release(backend)
    stale_lease = claim_task(backend, job_id)
    Worker(backend, "upgraded", 0).handle_message(job_id, 5)
    job = TenantRepository(backend, "a").get_resource("job", job_id)
    assert (job.status, job.progress, job.spec.release) == ("running", 0, RELEASE_VERSION)
    assert backend.store.list_paths(output_path) == []
    with pytest.raises(leases.LeaseLostError):
        leases.commit_shard(backend.database, stale_lease)
    with pytest.raises(leases.LeaseLostError):
        leases.fetch_leased_job(backend.database, stale_lease)
    drain_queue(backend)
    assert read_squares(backend, job_id) == [0, 1, 4, 9, 16, 25]


def test_concurrent_workers_restart_job_once(backend, monkeypatch, caplog):
    job_id, _ = start_job_of_earlier_release(backend)
    step_numbers = range(2, 6)
    barrier, restart_job = Barrier(len(step_numbers), timeout=30), leases.restart_job

    def restart_after_barrier(*arguments):
        barrier.wait()
        restart_job(*arguments)

    monkeypatch.setattr(leases, "restart_job", restart_after_barrier)
    with caplog.at_level(logging.INFO), ThreadPoolExecutor(len(step_numbers)) as executor:
        for step_number in step_numbers:
            executor.submit(Worker(backend, f"worker-{step_number}").handle_message, job_id, step_number)
    drain_queue(backend)
    assert caplog.text.count("of release 0.0.9 restarted") == 1
    assert read_squares(backend, job_id) == [0, 1, 4, 9, 16, 25]


def test_worker_rejects_job_of_newer_release(backend, monkeypatch):
    monkeypatch.setattr(worker, "RELEASE_VERSION", "0.9.0")
    job_id = submit_job(backend, release="0.10.0")
    drain_queue(backend)
    job = TenantRepository(backend, "a").get_resource("job", job_id)
    assert (job.status, job.spec.release) == ("failed", "0.10.0")
    assert "requires Shapward 0.10.0, but the worker runs 0.9.0" in job.error["detail"]


def test_worker_rejects_cached_job_that_newer_release_restarted(backend, monkeypatch):
    job_id, earlier_worker = submit_job(backend), Worker(backend, "earlier", 0)
    earlier_worker.handle_message(job_id, 0)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "RELEASE_VERSION", "99.0")
        Worker(backend, "upgraded", 0).handle_message(job_id, 1)
    earlier_worker.handle_message(job_id, 5)
    job = TenantRepository(backend, "a").get_resource("job", job_id)
    assert job.status == "failed"
    assert "requires Shapward 99.0" in job.error["detail"]


def test_supervisor_rejects_mismatched_store(backend, tmp_path):
    mismatched_backend = Backend(
        backend.settings.model_copy(update={"store_url": str(tmp_path / "elsewhere")})
    )
    submit_job(backend)
    Supervisor(backend, 1)
    mismatched_backend.initialize_storage()
    with pytest.raises(StoreError, match="same SHAPWARD_STORE_URL"):
        Supervisor(mismatched_backend, 1)
    assert not (tmp_path / "elsewhere").exists()


def test_running_worker_with_mismatched_store_preserves_state(backend, tmp_path):
    mismatched_backend = Backend(
        backend.settings.model_copy(update={"store_url": str(tmp_path / "elsewhere")})
    )
    mismatched_backend.initialize_storage()
    job_id, queue_worker = submit_job(backend), Worker(mismatched_backend, "stray")
    with backend.database.begin_write() as connection:
        garbage_collection.schedule_deletion(connection, "erased")
    with pytest.raises(StoreError):
        garbage_collection.collect_garbage(mismatched_backend)
    assert backend.database.fetch_rows(select(schema.garbage.c.path)) == [("erased",)]

    with ThreadPoolExecutor() as pool:
        worker_future = pool.submit(queue_worker.handle_message, job_id, 0)
        task_query = select(*schema.steps.c["state", "attempt", "losses"])
        wait_until(lambda: backend.database.fetch_rows(task_query)[0][:2] == ("ready", 1))
        # The worker waits until its store has the files that the database refers to.
        for path in backend.store.list_paths(""):
            mismatched_backend.store.write_bytes(path, backend.store.read_bytes(path))
        worker_future.result()
    assert backend.database.fetch_rows(task_query) == [("ready", 1, 0)]


def test_full_database_does_not_count_as_failed_attempt(backend, monkeypatch):
    job_id, original_commit = submit_job(backend), leases.commit_shard
    pending_errors = [DatabaseFullError(errno.ENOSPC, "full")] * (4 * leases.MAX_FAILED_ATTEMPTS)

    def commit_after_errors(*arguments):
        if pending_errors:
            raise pending_errors.pop()
        original_commit(*arguments)

    monkeypatch.setattr(leases, "commit_shard", commit_after_errors)
    drain_queue(backend)
    assert read_squares(backend, job_id) == [0, 1, 4, 9, 16, 25]


def test_concurrent_workers_run_each_shard_once_and_merge_in_order(backend, monkeypatch):
    executed_shards, original_run_shard = [], SquaresComputation.run_shard
    monkeypatch.setattr(
        SquaresComputation,
        "run_shard",
        lambda self, shard: executed_shards.append(shard[0]) or original_run_shard(self, shard),
    )
    monkeypatch.setattr(shard_outputs, "MAX_CACHED_BYTES", 40)
    job_id = submit_job(backend, shards_per_stage=10)

    def serve_until_job_succeeds(worker_name):
        queue_worker = Worker(backend, worker_name)
        while TenantRepository(backend, "a").get_resource("job", job_id).status != "successful":
            for message in backend.published_messages[-2:]:
                queue_worker.handle_message(*message)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve_until_job_succeeds, "xyz"))
    assert sorted(executed_shards) == list(range(20))
    assert read_squares(backend, job_id) == [i * i for i in range(20)]
    assert not backend.database.fetch_rows(select(schema.steps))


def test_expired_attempt_cannot_commit(backend, monkeypatch):
    monkeypatch.setattr(reconciler, "REMOTE_WORKER_GRACE_SECONDS", 3600)
    job_id = submit_job(backend)
    stale_lease = claim_task(backend, job_id, lease_seconds=-1)
    assert claim_task(backend, job_id) is None
    build_reconciler(backend)[0].reconcile_state()
    assert claim_task(backend, job_id) is None, (
        "another supervisor released the lease within the grace period"
    )
    local_reconciler, restart_requests = build_reconciler(backend, "other")
    local_reconciler.reconcile_state()
    assert restart_requests == ["other"]
    current_lease = claim_task(backend, job_id)
    assert (current_lease.step_number, current_lease.attempt) == (stale_lease.step_number, 2)
    assert current_lease.output_path != stale_lease.output_path
    assert not leases.renew_lease(backend.database, stale_lease, 60)
    with pytest.raises(leases.LeaseLostError):
        leases.commit_stage(backend.database, stale_lease, Stage([(7,)]))
    assert leases.renew_lease(backend.database, current_lease, 60)


def test_repeatedly_timed_out_task_fails_job_and_names_setting(backend):
    job_id = submit_job(backend)
    for _ in range(leases.MAX_FAILED_ATTEMPTS):
        assert claim_task(backend, job_id)
        with backend.database.begin_write() as connection:
            connection.execute(update(schema.steps).values(started_at=0))
        build_reconciler(backend, "other")[0].reconcile_state()
    assert (
        "SHAPWARD_STEP_SECONDS" in TenantRepository(backend, "a").get_resource("job", job_id).error["detail"]
    )


@pytest.mark.parametrize(
    ("fault", "expected_message"),
    [("bug", "3 times.*ValueError"), ("disk", "disk was full"), ("refusal", "^Column 'x'")],
)
def test_failing_shard_does_not_affect_other_jobs(backend, fault, expected_message):
    failing_job_id, valid_job_id = submit_job(backend, fault=fault), submit_job(backend)
    drain_queue(backend)
    failed_job = TenantRepository(backend, "a").get_resource("job", failing_job_id)
    assert failed_job.status == "failed"
    assert re.search(expected_message, failed_job.error["detail"])
    assert read_squares(backend, valid_job_id) == [0, 1, 4, 9, 16, 25]
    with pytest.raises(FileNotFoundError):
        backend.store.open_file(f"jobs/{failing_job_id}/shards/1-1.npz")


@pytest.mark.parametrize(("lease_count", "expected_failed_attempts"), [(1, [1]), (2, [0, 0])])
def test_worker_crash_counts_as_failed_attempt_only_with_single_lease(
    backend, lease_count, expected_failed_attempts
):
    for _ in range(lease_count):
        claim_task(backend, submit_job(backend))
    local_reconciler, _ = build_reconciler(backend)
    local_reconciler.record_worker_exit("other", "its worker crashed")
    local_reconciler.reconcile_state()
    ready_tasks = backend.database.fetch_rows(select(schema.steps).where(schema.steps.c.state == "ready"))
    assert [task.losses for task in ready_tasks] == expected_failed_attempts


def test_logs_contain_exception_type_but_not_message(backend, caplog):
    job_id = submit_job(backend, fault="bug")
    caplog.handler.setFormatter(JsonFormatter())
    with caplog.at_level(logging.INFO, "shapward"):
        drain_queue(backend)
    assert "ValueError" in caplog.text
    assert "Jane Roe" not in caplog.text
    assert {json.loads(line)["job_id"] for line in caplog.text.splitlines()} == {job_id}


def test_lost_messages_are_republished(backend, monkeypatch):
    monkeypatch.setattr(dispatch, "REPUBLISH_TIMEOUT_SECONDS", 3600)
    job_id = submit_job(backend)
    backend.published_messages.clear()
    dispatch.dispatch_ready_steps(backend)
    assert not backend.published_messages
    monkeypatch.setattr(dispatch, "REPUBLISH_TIMEOUT_SECONDS", 0.05)
    wait_until(lambda: dispatch.dispatch_ready_steps(backend) or backend.published_messages)
    drain_queue(backend)
    assert read_squares(backend, job_id) == [0, 1, 4, 9, 16, 25]


@pytest.mark.parametrize("backend", ["servers"], indirect=True)
def test_locked_task_row_does_not_block_dispatch_of_other_jobs(backend):
    submit_job(backend)
    with backend.database.begin_write() as connection:
        connection.execute(update(schema.steps).values(published_at=0))
    with backend.database.begin_write() as locking_connection:
        locking_connection.execute(select(schema.steps).with_for_update())
        second_job_id = submit_job(backend)
        assert backend.published_messages[1:] == [(second_job_id, 0)]


def test_scheduling_is_fair_across_tenants(backend):
    for _ in range(6):
        submit_job(backend, shards_per_stage=4)
    assert len(backend.published_messages) == dispatch.MAX_UNCLAIMED_MESSAGES
    small_job_id = submit_job(backend, "b", shards_per_stage=1)
    served_job_ids = drain_queue(backend, time_slice_seconds=0)
    assert len(served_job_ids) > 50
    assert max(i for i, job_id in enumerate(served_job_ids) if job_id == small_job_id) < 10


def test_interrupted_upload_is_garbage_collected(backend, monkeypatch):
    original_put = backend.store.put_path
    written_paths = []

    def put_and_crash(file, path):
        original_put(file, path)
        written_paths.append(path)
        raise SystemExit

    retained_path = (
        TenantRepository(backend, "a").get_resource("job", submit_job(backend)).spec.inputs["data"].path
    )
    monkeypatch.setattr(backend.store, "put_path", put_and_crash)
    with pytest.raises(SystemExit):
        submit_job(backend)
    with backend.database.begin_write() as connection:
        connection.execute(update(schema.garbage).values(due_at=0))
    garbage_collection.collect_garbage(backend)
    backend.store.open_file(retained_path).close()
    with pytest.raises(FileNotFoundError):
        backend.store.open_file(written_paths[0])
