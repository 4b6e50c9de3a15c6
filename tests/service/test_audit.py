"""The audit log and the request log."""

import json
import uuid

import httpx
import pytest
from sqlalchemy import delete, select, text, update
from sqlalchemy.exc import DBAPIError

import shapward
from shapward_jobs.database.schema import audit
from tests.service.conftest import upload_inputs
from tests.support.http import assert_problem_response
from tests.support.service import wait_until


def test_audit_log_records_actor_action_and_targets(service, sample_inputs):
    with service.create_http_client(service.create_api_key("admin")) as admin_http:
        write_key, read_key = (
            admin_http.post("/v1/keys", json={"scope": scope}).json() for scope in ("write", "read")
        )
        client = shapward.Client(service.url, write_key["key"])
        ids = upload_inputs(client, sample_inputs)
        job_id = client.wait(client.submit("shapley", **ids))["id"]
        with service.create_http_client(read_key["key"]) as http:
            download_response = http.get(f"/v1/jobs/{job_id}/files/values.csv")
            assert_problem_response(http.delete(f"/v1/jobs/{job_id}"), 403)
        client.delete(ids["data"], cascade=True)

        entries, page_url = [], f"/v1/audit?limit=2&target={job_id}"
        while page_url:
            page = admin_http.get(page_url).json()
            entries, page_url = page["items"][::-1] + entries, page["next"]
    assert [
        (entry["actor"], entry["action"], entry["status"], set(entry["targets"]))
        for entry in entries
        if entry["action"] != "get_job"
    ] == [
        (write_key["id"], "submit_job", 202, {job_id, *ids.values()}),
        (read_key["id"], "get_file", 200, {job_id, "values.csv"}),
        (read_key["id"], "delete_job", 403, {job_id}),
        (write_key["id"], "delete_dataset", 204, {job_id, ids["data"]}),
    ]
    (download_entry,) = (entry for entry in entries if entry["action"] == "get_file")
    assert (download_entry["request_id"], download_entry["address"]) == (
        download_response.headers["X-Request-ID"],
        "127.0.0.1",
    )


def test_polls_are_recorded_once_per_minute(service, sample_inputs):
    key = service.create_api_key("admin")
    client = shapward.Client(service.url, key)
    job_id = client.submit("shapley", **upload_inputs(client, sample_inputs))["id"]
    for _ in range(20):
        client.get(job_id)
    with service.create_http_client(key) as http:
        actions = [entry["action"] for entry in http.get("/v1/audit").json()["items"]]
    assert 1 <= actions.count("get_job") <= 2


def test_unauthenticated_request_is_recorded_without_client_text(service):
    request_id = str(uuid.uuid4())
    headers = {"X-Request-ID": request_id, "X-Forwarded-For": "192.0.2.1", "Authorization": "Bearer Jane"}
    response = httpx.get(f"{service.url}/v1/jobs/Jane", headers=headers)
    assert (response.status_code, response.headers["X-Request-ID"]) == (401, request_id)
    (entry,) = service.database.fetch_rows(select(audit).where(audit.c.request_id == request_id))
    assert (entry.actor, entry.tenant, entry.action, entry.status) == ("anonymous", None, "get_job", 401)
    assert (entry.address, entry.targets) == ("127.0.0.1", "")

    (line,) = wait_until(
        lambda: [line for line in service.log_path.read_text().splitlines() if request_id in line]
    )
    assert json.loads(line).items() >= {"request_id": request_id, "action": "get_job", "status": 401}.items()
    assert "Jane" not in line


def test_database_rejects_audit_log_modification(service):
    service.create_api_key()
    statements = [update(audit).values(actor="nobody"), delete(audit)]
    if service.database.engine.dialect.name == "postgresql":
        statements.append(text("TRUNCATE audit"))
    for statement in statements:
        with pytest.raises(DBAPIError, match="append-only"), service.database.begin_write() as connection:
            connection.execute(statement)


def test_unmatched_request_is_recorded(embedded_service):
    response = httpx.put(f"{embedded_service.url}/v1/jobs")
    (entry,) = embedded_service.database.fetch_rows(
        select(audit).where(audit.c.request_id == response.headers["X-Request-ID"])
    )
    assert (entry.actor, entry.action, entry.status) == ("anonymous", "unknown", 405)
