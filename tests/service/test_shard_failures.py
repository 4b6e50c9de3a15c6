"""A shard that crashes, hangs or exhausts memory in a worker process does not affect other jobs."""

import json
import os
import socket
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import shapward
from shapward_jobs.database.schema import steps
from tests.service.conftest import STACKS, assert_results_equal, upload_inputs
from tests.service.fault_injection import sitecustomize
from tests.service.fault_injection.sitecustomize import CRASH_SEED, HANG_SEED, MEMORY_EXHAUSTION_SEED
from tests.support.service import Service, wait_until


def build_fault_injection_service(directory, **settings):
    variables = {"PYTHONPATH": os.pathsep.join([str(Path(sitecustomize.__file__).parent), *sys.path])}
    return Service(directory, "serve", variables=variables, **settings)


@pytest.fixture(scope="module")
def expected_shapley_result(sample_inputs):
    return shapward.shapley(sample_inputs.model, sample_inputs.csv)


def start_hanging_job(service, inputs):
    job_id = service.client.submit("shapley", **inputs, seed=HANG_SEED)["id"]
    wait_until(lambda: any(task.shard for task in service.list_running_steps(job_id)))
    return job_id


@pytest.mark.parametrize(
    ("stack", "seed", "limit_settings", "expected_message"),
    [
        ("sqlite", CRASH_SEED, {}, "the worker was terminated by signal 11"),
        ("servers", CRASH_SEED, {}, "the worker was terminated by signal 11"),
        (
            "sqlite",
            MEMORY_EXHAUSTION_SEED,
            {"memory_limit_mb": 800},
            "the worker exceeded the memory limit of 800 MB",
        ),
    ],
)
def test_fatal_shard_does_not_affect_other_jobs(
    stack,
    seed,
    limit_settings,
    expected_message,
    stack_factory,
    tmp_path,
    sample_inputs,
    expected_shapley_result,
):
    with build_fault_injection_service(
        tmp_path, workers=1, **limit_settings, **stack_factory(stack)
    ) as service:
        client, inputs = service.client, upload_inputs(service.client, sample_inputs)
        earlier_job_id, failing_job_id, later_job_id = (
            client.submit("shapley", **inputs, seed=job_seed)["id"] for job_seed in (0, seed, 0)
        )
        with pytest.raises(shapward.ServiceError, match=f"failed 3 times. Last failure: {expected_message}"):
            client.wait(failing_job_id)
        for valid_job_id in (earlier_job_id, later_job_id):
            assert_results_equal(client.result(client.wait(valid_job_id)), expected_shapley_result)
    log_records = [json.loads(line) for line in service.log_path.read_text().splitlines() if "Job " in line]
    assert [line["job_id"] for line in log_records if "failed attempt" in line["message"]] == [
        failing_job_id
    ] * 3
    assert all(line["job_id"] in line["message"] for line in log_records)


def test_shard_exceeding_timeout_is_terminated(tmp_path, sample_inputs):
    with build_fault_injection_service(tmp_path, workers=1, step_seconds=6) as service:
        (worker,) = wait_until(lambda: service.find_children("shapward_worker"))
        start_hanging_job(service, upload_inputs(service.client, sample_inputs))
        wait_until(lambda: "exceeded the timeout of 6 seconds" in service.log_path.read_text())
        wait_until(lambda: worker not in service.find_children("shapward_worker"))


@pytest.mark.parametrize("stack", STACKS)
def test_hung_task_blocks_neither_new_job_nor_shutdown(stack, stack_factory, tmp_path, sample_inputs):
    with build_fault_injection_service(tmp_path, workers=1, **stack_factory(stack)) as service:
        client, inputs = service.client, upload_inputs(service.client, sample_inputs)
        hanging_job_id = start_hanging_job(service, inputs)
        small_job = client.submit("shapley", **inputs)
        wait_until(lambda: client.get(small_job)["status"] != "accepted")
        assert [task.attempt for task in service.list_running_steps(hanging_job_id)] == [1]

        request = service.create_http_client().build_request(
            "POST", "/v1/jobs", json={"kind": "shapley", **inputs}
        )
        with socket.create_connection(("127.0.0.1", urlsplit(service.url).port)) as client_socket:
            client_socket.sendall(encode_request_head(request))
            assert client_socket.recv(99).startswith(b"HTTP/1.1 100")
            service.process.terminate()
            wait_until(lambda: not service.list_running_steps())
            assert service.process.poll() is None
            client_socket.sendall(request.content)
            assert client_socket.recv(99).startswith(b"HTTP/1.1 20")
        assert service.process.wait(60) == 0
        assert {task.losses for task in service.database.fetch_rows(steps.select())} == {0}


def encode_request_head(request):
    """Encode the request line and headers of `request`, adding `Expect: 100-continue`.

    The server sends the 100 response once it has started to handle the request.
    """
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    return f"POST {request.url.path} HTTP/1.1\r\n{headers}Expect: 100-continue\r\n\r\n".encode()
