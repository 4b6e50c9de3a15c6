"""Authentication, scopes and tenant isolation on every route in the OpenAPI file."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import shapward
from shapward_jobs.backend import Backend
from shapward_jobs.settings import Settings
from shapward_jobs.tenants.api_keys import SCOPES
from shapward_jobs.tenants.repository import TenantRepository
from shapward_jobs.webhooks import repository
from tests.service.conftest import upload_inputs
from tests.support.http import assert_problem_response
from tests.support.service import build_environment

OPENAPI_PATHS = json.loads((Path(__file__).parents[2] / "openapi/openapi.json").read_text())["paths"]
ROUTES = [(method.upper(), path) for path in OPENAPI_PATHS for method in OPENAPI_PATHS[path]]
PUBLIC_ROUTES = [("GET", "/healthz"), ("GET", "/readyz"), ("GET", "/metrics")]


def get_expected_scope(method, path):
    """Return the scope that `method` on `path` requires, independently of the gateway's implementation."""
    if path.startswith(("/v1/keys", "/v1/audit", "/v1/webhooks")):
        return "admin"
    return "read" if method == "GET" or path == "/v1/explanations" else "write"


def insert_webhook(service, tenant):
    """Insert a webhook for `tenant` directly into the database and return its id.

    The service's `webhook_hosts` is empty, so it rejects registration over HTTP and sends no deliveries.
    """
    backend, previous_umask = Backend(Settings(**service.settings)), os.umask(0o077)
    try:
        return repository.create_webhook(TenantRepository(backend, tenant), "http://127.0.0.1/unused")["id"]
    finally:
        os.umask(previous_umask)
        backend.database.engine.dispose()


def create_populated_tenant(service, sample_inputs):
    tenant_name = secrets.token_hex(4)
    keys = {scope: service.create_api_key(scope, tenant_name) for scope in SCOPES}
    client = shapward.Client(service.url, keys["write"])
    inputs = upload_inputs(client, sample_inputs)
    job_id = client.wait(client.submit("shapley", **inputs))["id"]
    with service.create_http_client(keys["admin"]) as http:
        extra_key = http.post("/v1/keys", json={"scope": "admin"}).json()
    ids = {
        "datasets": inputs["data"],
        "models": inputs["model"],
        "jobs": job_id,
        "keys": extra_key["id"],
        "webhooks": insert_webhook(service, tenant_name),
    }
    return SimpleNamespace(keys=keys, ids=ids, inputs=inputs, extra_key=extra_key)


def format_route(path, ids):
    return path.format(id=ids.get(path.split("/")[2]), name="values.csv")


def list_tenant_resources(service, tenant):
    with service.create_http_client(tenant.keys["admin"]) as http:
        return {resource: http.get(f"/v1/{resource}").json()["items"] for resource in tenant.ids}


def test_routes_reject_unknown_keys_revoked_keys_and_insufficient_scopes(service, sample_inputs):
    tenant = create_populated_tenant(service, sample_inputs)
    with (
        service.create_http_client(tenant.keys["admin"]) as http,
        service.create_http_client(tenant.extra_key["key"]) as extra_key_http,
    ):
        assert extra_key_http.get("/v1/keys").is_success
        assert http.delete(f"/v1/keys/{tenant.extra_key['id']}").status_code == 204
    initial_resources = list_tenant_resources(service, tenant)

    def send_request(key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return http.request(method, format_route(path, tenant.ids), params={"cascade": True}, headers=headers)

    with httpx.Client(base_url=service.url, timeout=60) as http:
        assert set(http.get("/openapi.json").json()["paths"]) == set(OPENAPI_PATHS)
        assert len(ROUTES) >= 26
        for method, path in set(ROUTES) - set(PUBLIC_ROUTES):
            assert "Missing header" in assert_problem_response(send_request(None), 401)
            assert "not known" in assert_problem_response(send_request("shapward_" + "0" * 64), 401)
            assert "revoked" in assert_problem_response(send_request(tenant.extra_key["key"]), 401)
            required_scope = get_expected_scope(method, path)
            assert OPENAPI_PATHS[path][method.lower()]["x-scope"] == required_scope
            for scope in SCOPES[: SCOPES.index(required_scope)]:
                assert required_scope in assert_problem_response(send_request(tenant.keys[scope]), 403)
            if method == "GET":
                assert send_request(tenant.keys[required_scope]).status_code == 200, path
        for method, path in PUBLIC_ROUTES:
            response = http.request(method, path)
            assert response.is_success
            assert not [resource_id for resource_id in tenant.ids.values() if resource_id in response.text]
    assert list_tenant_resources(service, tenant) == initial_resources


def test_routes_isolate_tenants(service, sample_inputs):
    owner, other_tenant = (create_populated_tenant(service, sample_inputs) for _ in range(2))
    initial_resources = list_tenant_resources(service, owner)
    nonexistent_ids = {resource: resource_id[:-8] + "0" * 8 for resource, resource_id in owner.ids.items()}
    with service.create_http_client(other_tenant.keys["admin"]) as http:
        for method, path in sorted(set(ROUTES) - set(PUBLIC_ROUTES), key=lambda route: "{id}" in route[1]):
            if "{id}" in path:
                foreign_id_detail, nonexistent_id_detail = (
                    assert_problem_response(
                        http.request(method, format_route(path, ids), params={"cascade": True}), 404
                    )
                    for ids in (owner.ids, nonexistent_ids)
                )
                resource = path.split("/")[2]
                assert (
                    foreign_id_detail.replace(owner.ids[resource], nonexistent_ids[resource])
                    == nonexistent_id_detail
                )
            elif method == "GET":
                text = http.get(path).raise_for_status().text
                assert not [resource_id for resource_id in owner.ids.values() if resource_id in text]

        accessible_inputs, row = (
            other_tenant.inputs,
            sample_inputs.table[sample_inputs.features].iloc[0].to_dict(),
        )
        bodies = {
            "/v1/jobs": [
                {"kind": "shapley", **accessible_inputs, "model": owner.ids["models"]},
                {"kind": "shapley", **accessible_inputs, "model": owner.ids["jobs"]},
                {"kind": "shapley", **accessible_inputs, "data": owner.ids["datasets"]},
                {"kind": "shapley", **accessible_inputs, "background": owner.ids["datasets"]},
                {"kind": "patterns", "values": owner.ids["jobs"]},
            ],
            "/v1/explanations": [
                {"rows": [row], "model": owner.ids["models"], "background": accessible_inputs["data"]},
                {"rows": [row], "model": accessible_inputs["model"], "background": owner.ids["datasets"]},
            ],
        }
        for path, path_bodies in bodies.items():
            for body in path_bodies:
                assert "There is no" in assert_problem_response(http.post(path, json=body), 404)
    assert list_tenant_resources(service, owner) == initial_resources


def test_created_key_is_returned_only_once(service):
    with service.create_http_client(service.create_api_key("admin")) as http:
        created_key = http.post("/v1/keys", json={"scope": "read", "name": "Ward <3>"}).json()
        list_response = http.get("/v1/keys")
        assert "printable" in assert_problem_response(http.post("/v1/keys", json={"name": "a\0b"}), 422)
    assert created_key.pop("key") not in list_response.text
    assert list_response.json()["items"][0] == created_key
    assert (created_key["name"], created_key["scope"], created_key["revoked_at"]) == (
        "Ward <3>",
        "read",
        None,
    )


def test_cli_creates_lists_and_revokes_keys(service):
    def run_cli(*arguments):
        command = [sys.executable, "-m", "shapward_cli", *arguments]
        return subprocess.run(
            command, env=build_environment(service.settings), capture_output=True, text=True
        )

    key = run_cli("keys", "create", "--tenant", "lab", "--scope", "read", "--name", "Viewer").stdout.strip()
    with service.create_http_client(key) as http:
        assert http.get("/v1/usage").json()["tenant"] == "lab"
        assert_problem_response(http.post("/v1/jobs"), 403)
        assert run_cli("keys", "revoke", key).returncode == 0
        assert_problem_response(http.get("/v1/usage"), 401)
    key_record = json.loads(run_cli("keys", "list", "--tenant", "lab").stdout)
    assert key_record["name"] == "Viewer"
    assert key_record["revoked_at"] >= key_record["created_at"]
    audit_entries = [json.loads(line) for line in run_cli("audit", "--tenant", "lab").stdout.splitlines()]
    assert [(entry["actor"], entry["action"], entry["status"]) for entry in audit_entries] == [
        ("operator", "create_key", None),
        (key_record["id"], "get_usage", 200),
        (key_record["id"], "submit_job", 403),
        ("operator", "revoke_key", None),
        (key_record["id"], "get_usage", 401),
    ]


@pytest.mark.parametrize("command", [["keys", "list"], ["audit"]])
def test_cli_rejects_nonexistent_data_directory(tmp_path, command):
    command = [sys.executable, "-m", "shapward_cli", *command, "--data-dir", tmp_path / "typo"]
    process = subprocess.run(command, env=build_environment({}), capture_output=True, text=True)
    assert (process.returncode, "No service database" in process.stderr) == (1, True)
    assert not (tmp_path / "typo").exists()
