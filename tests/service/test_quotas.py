"""Per-tenant quotas on request rate, unfinished jobs and storage."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import shapward
from shapward_gateway.auth import rate_limiter
from shapward_jobs.errors import QuotaError
from shapward_jobs.settings import Settings
from tests.service.conftest import STACKS, upload_inputs
from tests.support.http import assert_problem_response
from tests.support.service import Service, wait_until

TENANT_LIMITS = {"rate-limited": {"max_requests_per_minute": 20}, "storage-limited": {"max_storage_mb": 1}}


@pytest.fixture(scope="module", params=STACKS)
def quota_service(request, tmp_path_factory, stack_factory):
    """Run a gateway with quotas and no workers, so that jobs stay queued."""
    settings = {
        "max_queued_jobs": 2,
        "tenant_limits": json.dumps(TENANT_LIMITS),
        **stack_factory(request.param),
    }
    with Service(tmp_path_factory.mktemp("limited"), "gateway", **settings) as service:
        yield service


def test_rate_limited_tenant_receives_retry_after(quota_service):
    with (
        quota_service.create_http_client(quota_service.create_api_key(tenant="rate-limited")) as http,
        quota_service.create_http_client() as other_tenant_http,
    ):
        assert [http.get("/v1/jobs").status_code for _ in range(20)] == [200] * 20
        rejected_response = wait_until(lambda: (response := http.get("/v1/jobs")).is_error and response)
        assert "20 requests per minute" in assert_problem_response(rejected_response, 429)
        assert 1 <= int(rejected_response.headers["Retry-After"]) <= 60 / 20
        assert other_tenant_http.get("/v1/jobs").is_success
        wait_until(lambda: http.get("/v1/jobs").is_success)


def test_rate_limiter_accepts_a_request_after_the_retry_delay(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(rate_limiter, "time", clock)
    limiter = rate_limiter.RateLimiter(Settings(data_dir=tmp_path, max_requests_per_minute=20))
    for _ in range(20):
        limiter.consume_token("a")
    for clock.now, expected_delay in [(0.0, 3), (0.5, 3), (2.0, 1)]:
        with pytest.raises(QuotaError) as error:
            limiter.consume_token("a")
        assert error.value.retry_after == expected_delay
    clock.now += error.value.retry_after
    limiter.consume_token("a")


def test_queued_job_quota_rejects_submissions_until_job_ends(quota_service, sample_inputs):
    body = {"kind": "shapley", **upload_inputs(quota_service.client, sample_inputs)}
    with quota_service.create_http_client() as http:
        first_response, _, rejected_response = (
            http.post("/v1/jobs", json=body, headers={"Idempotency-Key": idempotency_key})
            for idempotency_key in "123"
        )
        assert "2 unfinished jobs" in assert_problem_response(rejected_response, 429)
        assert int(rejected_response.headers["Retry-After"]) > 0
        assert (
            http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "1"}).json() == first_response.json()
        )
        assert http.get("/v1/usage").json().items() >= {"queued_jobs": 2, "max_queued_jobs": 2}.items()
        quota_service.client.cancel(first_response.json())
        assert http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "3"}).status_code == 202


def test_storage_quota_rejects_uploads_until_dataset_is_deleted(quota_service):
    client = shapward.Client(quota_service.url, quota_service.create_api_key(tenant="storage-limited"))
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(7000, 10))).add_prefix("x")
    first_dataset = client.upload_dataset(table)
    stored_paths = quota_service.store.list_paths("")
    with pytest.raises(shapward.ServiceError, match=r"max_storage_mb=1\)"):
        client.upload_dataset(table)
    assert quota_service.store.list_paths("") == stored_paths
    client.delete(first_dataset)
    assert client.upload_dataset(table)["rows"] == 7000
