"""Idempotency keys and long polling."""

import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

import shapward
from tests.service.conftest import upload_inputs
from tests.support.http import NON_TERMINATING_SAGE_OPTIONS, assert_problem_response
from tests.support.service import Service

IDEMPOTENCY_HEADERS = {"Idempotency-Key": "monday's batch"}


def test_repeated_upload_is_stored_once(service, sample_inputs):
    with (
        service.create_http_client(service.create_api_key()) as http,
        service.create_http_client(service.create_api_key()) as other_tenant_http,
    ):
        for resource, path in (("datasets", sample_inputs.csv), ("models", sample_inputs.model_file)):
            url, content = f"/v1/{resource}", path.read_bytes()
            first_response, replayed_response = (
                http.post(url, files={"file": content}, headers=IDEMPOTENCY_HEADERS) for _ in range(2)
            )
            assert (replayed_response.status_code, replayed_response.json()) == (201, first_response.json())
            assert replayed_response.headers["Location"] == first_response.headers["Location"]
            assert (
                "Idempotent-Replayed" in first_response.headers,
                replayed_response.headers["Idempotent-Replayed"],
            ) == (
                False,
                "true",
            )
            conflicting_response = http.post(
                url, files={"file": content + b"\n"}, headers=IDEMPOTENCY_HEADERS
            )
            assert "different request" in assert_problem_response(conflicting_response, 422)
            assert len(http.get(url).json()["items"]) == 1
            assert (
                other_tenant_http.post(url, files={"file": content}, headers=IDEMPOTENCY_HEADERS).json()["id"]
                != first_response.json()["id"]
            )


def test_concurrent_submissions_create_one_job(service, sample_inputs):
    key = service.create_api_key()
    body = {"kind": "shapley", **upload_inputs(shapward.Client(service.url, key), sample_inputs)}
    initial_key_paths = set(service.store.list_paths("seals"))
    with service.create_http_client(key) as http, ThreadPoolExecutor(8) as pool:
        assert_problem_response(
            http.post("/v1/jobs", json=body | {"background": "typo"}, headers=IDEMPOTENCY_HEADERS), 404
        )
        responses = list(
            pool.map(lambda _: http.post("/v1/jobs", json=body, headers=IDEMPOTENCY_HEADERS), range(8))
        )
        (job,) = http.get("/v1/jobs").json()["items"]
        assert "different request" in assert_problem_response(
            http.post("/v1/jobs", json=body | {"seed": 1}, headers=IDEMPOTENCY_HEADERS), 422
        )
    assert {(response.status_code, response.json()["id"]) for response in responses} == {(202, job["id"])}
    assert sum("Idempotent-Replayed" in response.headers for response in responses) == 7
    assert set(service.store.list_paths("seals")) - initial_key_paths == {f"seals/{job['id']}"}


@contextmanager
def open_long_poll(service, path, headers):
    """Yield a connection whose GET request the gateway has received. Its response is not yet read."""
    with closing(HTTPConnection(service.url.removeprefix("http://"), timeout=30)) as connection:
        connection.request("GET", path, headers={"Authorization": f"Bearer {service.key}", **headers})
        # The gateway accepts connections in order, so it reads that request before it responds to this one.
        with service.create_http_client() as http:
            http.get("/v1/jobs").raise_for_status()
        yield connection


@pytest.mark.parametrize(("query", "headers"), [("?wait=60", {}), ("", {"Prefer": "respond-async, wait=60"})])
def test_long_poll_returns_when_job_ends(service, sample_inputs, query, headers):
    job = service.client.submit(
        "sage", **upload_inputs(service.client, sample_inputs), **NON_TERMINATING_SAGE_OPTIONS
    )
    path = job["links"]["self"]
    with service.create_http_client() as http, open_long_poll(service, path + query, headers) as connection:
        timeout_response = http.get(path, params={"wait": 0.5})
        assert (timeout_response.json()["finished_at"], timeout_response.headers["Retry-After"]) == (
            None,
            "1",
        )
        readable_sockets, _, _ = select.select([connection.sock], [], [], 0)
        assert not readable_sockets
        service.client.cancel(job)
        assert json.load(connection.getresponse())["status"] == "dismissed"


def test_shutdown_responds_to_pending_long_polls(tmp_path, sample_inputs):
    with Service(tmp_path, "gateway") as service:
        path = service.client.submit("shapley", **upload_inputs(service.client, sample_inputs))["links"][
            "self"
        ]
        with open_long_poll(service, f"{path}?wait=60", {}) as connection:
            assert service.stop_process() == 0
            assert json.load(connection.getresponse())["status"] == "accepted"
