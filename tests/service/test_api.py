"""HTTP tests of the REST API on the SQLite and server stacks."""

import io
import os
import pickle
import re
import stat
from contextlib import suppress
from pathlib import Path

import httpx
import pandas as pd
import pytest

import shapward
from shapward.registry import METHODS
from tests.service.conftest import assert_results_equal, upload_inputs
from tests.support.http import NON_TERMINATING_SAGE_OPTIONS, assert_problem_response
from tests.support.service import wait_until


def test_job_lifecycle_from_upload_to_download(service, sample_inputs):
    with service.create_http_client() as http:
        model_response = http.post("/v1/models", files={"file": sample_inputs.model_file.read_bytes()})
        dataset_response = http.post(
            "/v1/datasets", files={"file": ("clinic.csv", sample_inputs.csv.read_bytes())}
        )
        assert (model_response.status_code, dataset_response.status_code) == (201, 201)
        assert (model_response.json()["features"], model_response.json()["objective"]) == (
            sample_inputs.features,
            "reg:squarederror",
        )
        assert dataset_response.json()["rows"] == 300
        assert [column["name"] for column in dataset_response.json()["columns"]] == list(sample_inputs.table)
        assert http.get(dataset_response.headers["Location"]).json() == dataset_response.json()

        body = {
            "kind": "shapley",
            "model": model_response.json()["id"],
            "data": dataset_response.json()["id"],
        }
        submit_response = http.post("/v1/jobs", json=body)
        assert (submit_response.status_code, submit_response.json()["status"]) == (202, "accepted")
        job_url = submit_response.headers["Location"]
        wait_until(lambda: "Retry-After" not in http.get(job_url).headers)
        job = http.get(job_url).json()
        assert (job["status"], job["progress"], job["error"]) == ("successful", 1, None)

        result = http.get(job["links"]["result"]).json()
        assert result["options"]["method"] == "marginal"
        assert {"values.csv", "errors.csv", "values.parquet", "errors.parquet"} <= set(result["files"])
        csv_text = http.get(f"{job_url}/files/values.csv").text
        assert "no file" in assert_problem_response(http.get(f"{job_url}/files/report.doc"), 404)
        assert "already ended" in assert_problem_response(http.post(f"{job_url}/cancel"), 409)

    values = pd.read_csv(io.StringIO(csv_text), index_col=0)
    assert list(values.index) == list(sample_inputs.table.patient_id)
    assert (
        values.to_numpy() == shapward.shapley(sample_inputs.model, sample_inputs.table).values.to_numpy()
    ).all()
    stored_names = [name for name in result["files"] if not name.startswith(("report.", "figure-"))]
    wait_until(lambda: len(service.list_stored_files(job["id"])) == len(stored_names))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("shapley", {"method": "conditional", "approach": "gaussian", "groups": {"size": ["age", "weight"]}}),
        ("sage", {"outcome": "stay", "seed": 3}),
    ],
)
def test_two_workers_match_library_result(service, sample_inputs, kind, options):
    inputs = {
        "model": sample_inputs.model,
        "data": sample_inputs.table[:40],
        "background": sample_inputs.table[40:],
    }
    expected = getattr(shapward, kind)(**inputs, **options)
    assert expected.errors.to_numpy().max() > 0
    assert_results_equal(getattr(service.client, kind)(**inputs, **options), expected)


@pytest.mark.parametrize(
    ("transform_table", "options", "expected_message"),
    [
        (lambda table: table.drop(columns="pulse"), {}, "pulse"),
        (
            lambda table: table.astype({"urea": str}).replace({"urea": {str(table.urea[7]): "high"}}),
            {},
            "urea",
        ),
        (None, {"groups": {"a": ["age", "urea"], "b": ["urea"]}}, "overlap"),
        (None, {"groups": {"a": ["height"]}}, "height"),
        (None, {"tolerence": 0.1}, "tolerence"),
        (None, {"tolerance": -1}, "tolerance"),
        (None, {"kind": "shap"}, "shapley"),
        (None, {"kind": "sage"}, "outcome"),
        (None, {"kind": "sage", "outcome": "death"}, "death"),
    ],
)
def test_rejects_invalid_job_at_submission(
    embedded_service, sample_inputs, transform_table, options, expected_message
):
    ids = upload_inputs(embedded_service.client, sample_inputs)
    if transform_table:
        ids["data"] = embedded_service.client.upload_dataset(transform_table(sample_inputs.table))["id"]
    with embedded_service.create_http_client() as http:
        assert expected_message in assert_problem_response(
            http.post("/v1/jobs", json={"kind": "shapley", **ids, **options}), 422
        )
    assert all(job["inputs"]["data"] != ids["data"] for job in embedded_service.client.list("jobs"))


@pytest.mark.parametrize(
    ("resource", "content", "form_fields", "expected_status", "expected_message"),
    [
        ("models", b"age,weight\n1,2\n", {}, 422, "model"),
        ("models", pickle.dumps({"a": 1}), {}, 422, "pickle"),
        ("models", b"{}", {"categories": "{sex: F}"}, 422, "categories"),
        ("models", b"{}", {"missing": "none of them"}, 422, "missing"),
        ("datasets", b"", {}, 422, "empty"),
        ("datasets", b"age,weight\n", {}, 422, "rows"),
        ("datasets", b"age\n1\n", {"missing_code": "9"}, 422, "missing_code"),
        ("datasets", b"1\n" * (11 << 20), {}, 413, "20 MB"),
    ],
    ids=range(8),
)
def test_rejects_invalid_upload_and_stores_no_files(
    embedded_service, resource, content, form_fields, expected_status, expected_message
):
    initial_paths = set((embedded_service.data_dir / "files").glob(f"{resource}/*"))
    with embedded_service.create_http_client() as http:
        detail = assert_problem_response(
            http.post(f"/v1/{resource}", files={"file": content}, data=form_fields), expected_status
        )
    assert expected_message in detail
    assert "scratch" not in detail
    assert set((embedded_service.data_dir / "files").glob(f"{resource}/*")) == initial_paths
    assert not list(embedded_service.data_dir.glob("scratch/*/*/upload-*"))


def test_invalid_requests_return_problem_details(service):
    with service.create_http_client() as http:
        json_headers = {"Content-Type": "application/json"}
        assert "JSON" in assert_problem_response(
            http.post("/v1/jobs", content="{", headers=json_headers), 422
        )
        assert "application/json" in assert_problem_response(
            http.post("/v1/jobs", data={"kind": "sage"}), 422
        )
        assert "limit" in assert_problem_response(
            http.post("/v1/jobs", content=iter([b" " * 2**20] * 9), headers=json_headers), 413
        )
        assert "model" in assert_problem_response(
            http.post("/v1/jobs", json={"kind": "shapley", "model": "\0", "data": ""}), 404
        )
        assert "file" in assert_problem_response(http.post("/v1/datasets"), 422)
        assert "limit" in assert_problem_response(http.get("/v1/jobs?limit=0"), 422)
        assert_problem_response(http.get("/v1/jobs/%00"), 404)
        assert_problem_response(http.get("/v2"), 404)
        assert_problem_response(http.put("/v1/jobs"), 405)


def test_upload_joins_files_with_id_columns_and_missing_codes(embedded_service):
    files = [
        ("file", ("labs.csv", "id,urea\nA,1.5\nB,-9999\nC,2.5\n")),
        ("file", ("Größe.tsv", "height\tperson\n170\tB\n180\tA\n")),
    ]
    with embedded_service.create_http_client() as http:
        form_fields = {"id_columns": ["id", "person"], "missing_codes": "-9999"}
        dataset = http.post("/v1/datasets", files=files, data=form_fields).json()
    assert (dataset["rows"], dataset["join"]["unmatched_ids"]) == (2, ["C"])
    assert dataset["files"] == ["labs.csv", "Größe.tsv"]
    assert {column["name"]: column["missing"] for column in dataset["columns"]} == {
        "id": 0,
        "urea": 1,
        "height": 0,
    }


def test_lists_are_paginated_newest_first(service):
    key = service.create_api_key()
    client = shapward.Client(service.url, key)
    ids = [client.upload_dataset(pd.DataFrame({"x": [index]}))["id"] for index in range(3)]
    with service.create_http_client(key) as http:
        first_page = http.get("/v1/datasets?limit=2").json()
        second_page = http.get(first_page["next"]).json()
    assert [item["id"] for item in first_page["items"] + second_page["items"]] == ids[::-1]
    assert second_page["next"] is None


def test_small_job_completes_during_long_job_and_cancellation_stops_it(service, sample_inputs):
    client, ids = service.client, upload_inputs(service.client, sample_inputs)
    job_id = client.submit("sage", **ids, **NON_TERMINATING_SAGE_OPTIONS)["id"]
    wait_until(lambda: service.list_stored_files(job_id))
    client.shapley(**ids)
    assert client.get(job_id)["status"] == "running"
    with service.create_http_client() as http:
        assert "running" in assert_problem_response(http.get(f"/v1/jobs/{job_id}/result"), 409)
        assert job_id in assert_problem_response(http.delete(f"/v1/models/{ids['model']}"), 409)
    assert client.cancel(job_id)["status"] == client.cancel(job_id)["status"] == "dismissed"
    with pytest.raises(shapward.ServiceError, match="cancelled"):
        client.wait(job_id)
    wait_until(lambda: not service.list_stored_files(job_id))


def test_delete_removes_dependent_jobs_only_with_cascade(service, sample_inputs):
    client, ids = service.client, upload_inputs(service.client, sample_inputs)
    finished_job_id = client.submit("shapley", **ids)["id"]
    client.wait(finished_job_id)
    client.delete(ids["model"])
    with pytest.raises(shapward.ServiceError, match=f"{finished_job_id}.*cascade"):
        client.delete(ids["data"])
    assert client.result(finished_job_id).values.shape == (300, 6)

    running_job_id = client.submit(
        "sage", model=sample_inputs.model_file, data=ids["data"], **NON_TERMINATING_SAGE_OPTIONS
    )["id"]
    wait_until(lambda: service.list_stored_files(running_job_id))
    client.delete(ids["data"], cascade=True)
    for resource_id in (*ids.values(), finished_job_id, running_job_id):
        with pytest.raises(shapward.ServiceError, match="There is no"):
            client.get(resource_id)
    wait_until(lambda: not service.list_stored_files(*ids.values(), finished_job_id, running_job_id))


def test_data_directory_is_owner_only_and_database_and_log_omit_keys(embedded_service, sample_inputs):
    key = embedded_service.create_api_key()
    with shapward.Client(embedded_service.url, key) as client:
        job_id = client.submit("shapley", model=sample_inputs.model, data=sample_inputs.csv)["id"]
        client.wait(job_id)
    job_directory = embedded_service.data_dir / "files" / "jobs" / job_id
    assert job_directory.is_dir()
    wait_until(lambda: not (job_directory / "shards").exists())
    for directory, _, names in os.walk(embedded_service.data_dir):
        for path in [Path(directory), *(Path(directory, name) for name in names)]:
            # Garbage collection may concurrently delete the files of previously cancelled jobs.
            with suppress(FileNotFoundError):
                assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path
    for path in [embedded_service.log_path, *embedded_service.data_dir.glob("*.db*")]:
        content = path.read_bytes()
        assert key.encode() not in content
        assert embedded_service.key.encode() not in content


def test_health_and_metrics_endpoints_report_service_state(service, sample_inputs):
    def get_successful_job_count():
        return float(re.search(r'shapward_jobs\{status="successful"\} (\S+)', http.get("/metrics").text)[1])

    with httpx.Client(base_url=service.url, timeout=60) as http:
        assert http.get("/healthz").is_success
        assert http.get("/readyz").is_success
        initial_count = get_successful_job_count()
        service.client.shapley(sample_inputs.model, sample_inputs.csv)
        assert get_successful_job_count() == initial_count + 1
        assert (
            'shapward_request_seconds_count{operation="submit_job",status="202"}' in http.get("/metrics").text
        )


@pytest.mark.parametrize("page_path", ["/", "/docs"])
def test_pages_load_no_external_resources(embedded_service, page_path):
    with httpx.Client(base_url=embedded_service.url, timeout=60) as http:
        html = http.get(page_path).text
        resource_urls = re.findall(r'(?:src|href)="([^"]+)"', html)
        assert resource_urls
        assert not re.search(r"https?:|\"//", html)
        assert all(http.get(resource_url).is_success for resource_url in resource_urls)


def test_every_method_is_a_job_kind(embedded_service):
    with embedded_service.create_http_client() as http:
        body = http.get("/openapi.json").json()["paths"]["/v1/jobs"]["post"]["requestBody"]
        content = body["content"]["application/json"]
        assert set(content["schema"]["discriminator"]["mapping"]) == set(METHODS)
        for example in content["examples"].values():
            # Each example passes validation and fails only because its ids do not exist.
            assert "There is no" in assert_problem_response(http.post("/v1/jobs", json=example["value"]), 404)


@pytest.mark.parametrize("field", [{"features": '["\\ud800"]'}, {"categories": '{"age": ["\\ud800"]}'}])
def test_rejects_unpaired_surrogate_before_storing(embedded_service, sample_inputs, field):
    with embedded_service.create_http_client(embedded_service.create_api_key()) as http:
        response = http.post("/v1/models", files={"file": sample_inputs.model_file.read_bytes()}, data=field)
        assert "Unicode" in assert_problem_response(response, 422)
        assert http.get("/v1/models").json()["items"] == []


@pytest.mark.parametrize("chunk_size", [1, 7, 1 << 20])
def test_accepts_chunked_upload_and_rejects_truncated_body(embedded_service, chunk_size):
    files = [("file", (name, f"id,{name}\n1,2\n3,4\n")) for name in "ab"]
    request = httpx.Request("POST", embedded_service.url, files=files)
    complete_body, headers = request.read(), {"Content-Type": request.headers["Content-Type"]}

    def post_in_chunks(body):
        chunks = (body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size))
        return http.post("/v1/datasets", content=chunks, headers=headers)

    with embedded_service.create_http_client() as http:
        assert post_in_chunks(complete_body).json()["files"] == ["a", "b"]
        assert "truncated" in assert_problem_response(
            post_in_chunks(complete_body[: complete_body.rindex(b"3,4")]), 400
        )
