"""Job results are unchanged when processes are killed, suspended or restarted."""

import errno
import signal
import socket
from contextlib import suppress
from functools import partial

import httpx
import psutil
import pytest
from sqlalchemy import select

from shapward_jobs.database.schema import steps
from tests.service.conftest import MULTI_SHARD_OPTIONS, STACKS, assert_results_equal, upload_inputs
from tests.support.service import Service, has_exited, wait_until


@pytest.fixture(scope="module", params=STACKS)
def single_worker_service(request, tmp_path_factory, stack_factory):
    """Run a service with one worker, dedicated to the fault injection tests of this module."""
    directory, settings = tmp_path_factory.mktemp("lone"), stack_factory(request.param)
    with Service(directory, "serve", "--workers", "1", lease_seconds=4, **settings) as service:
        yield service


def suspend_worker_during_task(service, job_id):
    return service.suspend_worker_during_step(steps.c.job_id == job_id, steps.c.number > 1)


def submit_sage_job(service, sample_inputs):
    return service.client.submit(
        "sage", **upload_inputs(service.client, sample_inputs), **MULTI_SHARD_OPTIONS
    )["id"]


def wait_for_result(service, job_id):
    progress_values = []
    service.client.wait(job_id, progress=progress_values.append, timeout=200)
    assert progress_values == sorted(progress_values)
    return service.client.result(job_id)


def test_single_worker_matches_library_result(single_worker_service, sample_inputs, expected_sage_result):
    assert_results_equal(
        wait_for_result(single_worker_service, submit_sage_job(single_worker_service, sample_inputs)),
        expected_sage_result,
    )


def test_killed_worker_is_replaced_and_task_is_retried(
    single_worker_service, sample_inputs, expected_sage_result
):
    job_id = submit_sage_job(single_worker_service, sample_inputs)
    suspend_worker_during_task(single_worker_service, job_id).kill()
    assert_results_equal(wait_for_result(single_worker_service, job_id), expected_sage_result)
    assert f"Job {job_id} failed attempt 1" in single_worker_service.log_path.read_text()


def test_suspended_worker_is_replaced(single_worker_service, sample_inputs, expected_sage_result):
    job_id = submit_sage_job(single_worker_service, sample_inputs)
    worker = suspend_worker_during_task(single_worker_service, job_id)
    try:
        assert_results_equal(wait_for_result(single_worker_service, job_id), expected_sage_result)
        assert has_exited(worker)
    finally:
        with suppress(psutil.NoSuchProcess):
            worker.kill()


def test_killed_service_leaves_no_orphans_and_jobs_resume(
    single_worker_service, sample_inputs, expected_sage_result
):
    earlier_job_id = single_worker_service.client.submit(
        "shapley", **upload_inputs(single_worker_service.client, sample_inputs)
    )["id"]
    earlier_result = wait_for_result(single_worker_service, earlier_job_id)
    job_id = submit_sage_job(single_worker_service, sample_inputs)
    wait_until(lambda: single_worker_service.list_stored_files(job_id))
    children = single_worker_service.process.children(recursive=True)
    assert len(children) >= 3
    single_worker_service.stop_process(signal.SIGKILL)
    wait_until(lambda: all(map(has_exited, children)), timeout_seconds=20)
    assert single_worker_service.database.fetch_rows(select(steps).where(steps.c.job_id == job_id)), (
        "job finished before SIGKILL"
    )
    scratch_paths = set(single_worker_service.data_dir.glob("scratch/*"))

    single_worker_service.start_process()
    assert_results_equal(wait_for_result(single_worker_service, job_id), expected_sage_result)
    assert_results_equal(single_worker_service.client.result(earlier_job_id), earlier_result)
    assert scratch_paths
    assert not scratch_paths & set(single_worker_service.data_dir.glob("scratch/*"))


def test_shutdown_signal_stops_all_processes_without_failed_attempt(single_worker_service, sample_inputs):
    job_id = submit_sage_job(single_worker_service, sample_inputs)
    suspend_worker_during_task(single_worker_service, job_id)
    children = single_worker_service.process.children(recursive=True)
    assert (
        single_worker_service.stop_process(
            signal.SIGINT if "broker_url" in single_worker_service.settings else signal.SIGTERM
        )
        == 0
    )
    wait_until(lambda: all(map(has_exited, children)), timeout_seconds=20)
    unfinished_tasks = single_worker_service.database.fetch_rows(
        select(steps).where(steps.c.job_id == job_id, steps.c.state != "done")
    )
    assert {(task.state, task.losses) for task in unfinished_tasks} == {("ready", 0)}
    assert "Traceback" not in single_worker_service.log_path.read_text()


def test_second_worker_completes_job_of_killed_worker(embedded_service, sample_inputs, expected_sage_result):
    job_id = submit_sage_job(embedded_service, sample_inputs)
    suspend_worker_during_task(embedded_service, job_id).kill()
    assert_results_equal(wait_for_result(embedded_service, job_id), expected_sage_result)


def test_killed_gateway_is_replaced_without_client_error(
    embedded_service, sample_inputs, expected_sage_result
):
    job_id = submit_sage_job(embedded_service, sample_inputs)
    (gateway,) = embedded_service.find_children("shapward_gateway")
    gateway.kill()
    assert_results_equal(wait_for_result(embedded_service, job_id), expected_sage_result)


def test_job_accepted_during_redis_outage_runs_after_recovery(
    distributed_service, sample_inputs, expected_sage_result
):
    distributed_service.redis.stop_process()
    try:
        job_id = submit_sage_job(distributed_service, sample_inputs)
        response = httpx.get(f"{distributed_service.url}/readyz", timeout=60)
        assert (response.status_code, "broker" in response.json()["detail"]) == (503, True)
    finally:
        distributed_service.redis.start_process()
    assert_results_equal(wait_for_result(distributed_service, job_id), expected_sage_result)


def test_job_resumes_after_store_outage_without_failed_attempt(
    distributed_service, s3, sample_inputs, expected_sage_result
):
    job_id = submit_sage_job(distributed_service, sample_inputs)
    wait_until(lambda: distributed_service.list_stored_files(job_id))
    s3.stop_process()
    try:
        wait_until(
            lambda: "the file store was unavailable" in distributed_service.workers.log_path.read_text()
        )
        with distributed_service.create_http_client() as http:
            response = http.post("/v1/datasets", files={"file": sample_inputs.csv.read_bytes()})
            assert (response.status_code, "file store" in response.json()["detail"]) == (503, True)
            assert "file store" in http.get("/readyz").json()["detail"]
        assert {task.losses for task in distributed_service.database.fetch_rows(select(steps))} == {0}
    finally:
        s3.start_process()
    assert_results_equal(wait_for_result(distributed_service, job_id), expected_sage_result)


def test_gateway_shutdown_completes_active_requests_and_refuses_connections(tmp_path, sample_inputs):
    with Service(tmp_path, "gateway") as service, service.create_http_client() as http:
        assert http.get("/readyz").status_code == 200
        address = ("127.0.0.1", int(service.settings["port"]))

        def is_connection_refused():
            with socket.socket() as client_socket:
                return client_socket.connect_ex(address) == errno.ECONNREFUSED

        def stream_body_during_shutdown():
            yield b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n'
            # The gateway has received the upload request by the time this request returns.
            assert list(service.client.list("datasets")) == []
            service.process.terminate()
            wait_until(is_connection_refused, timeout_seconds=20)
            yield sample_inputs.csv.read_bytes() + b"\r\n--edge--\r\n"

        headers = {"Content-Type": "multipart/form-data; boundary=edge"}
        assert (
            http.post("/v1/datasets", content=stream_body_during_shutdown(), headers=headers).status_code
            == 201
        )
        assert service.process.wait(60) == 0


def test_unresponsive_store_is_reported_and_does_not_block_cached_explainer(
    distributed_service, s3, sample_inputs
):
    model, background = upload_inputs(distributed_service.client, sample_inputs).values()
    request_explanation = partial(
        distributed_service.client.explain, model, sample_inputs.table[:1], background=background
    )
    expected = request_explanation()
    s3.process.send_signal(signal.SIGSTOP)
    try:
        with distributed_service.create_http_client() as http:
            # During these requests, the explanation process polls the store for erased inputs.
            for _ in range(2):
                assert "file store" in http.get("/readyz", timeout=30).json()["detail"]
        assert request_explanation() == expected
    finally:
        s3.process.send_signal(signal.SIGCONT)
