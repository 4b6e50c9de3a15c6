"""Everything that release 0.1.0 stored opens with the same values in the current code.

The fixtures come from `generate_fixtures.py`. If a test here fails, fix the code or add a migration; do not
regenerate the fixtures. Only documented interfaces are used, so that internal names are free to change.
"""

import hashlib
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shapward
from tests.support.service import Service, run_command

FIXTURE_DIRECTORY = Path(__file__).parent / "release_0_1_0"
EXPECTED_LIBRARY = json.loads((FIXTURE_DIRECTORY / "library.json").read_bytes())
EXPECTED_SERVICE = json.loads((FIXTURE_DIRECTORY / "service.json").read_bytes())
IDS, TENANTS = EXPECTED_SERVICE["ids"], EXPECTED_SERVICE["tenants"]
DEFAULT_KEY = TENANTS["default"]["key"]
UNFINISHED_IDS = (IDS["queued"], IDS["partial"])

# The main table of each result: its attribute, and the stem of its Parquet file.
MAIN_TABLES = {
    "shapley": ("values", "values"),
    "shapley_grouped": ("values", "values"),
    "shapley_clustered": ("values", "values"),
    "shapley_conditional": ("values", "values"),
    "shapley_multi_output": ("values", "values"),
    "sage": ("values", "values"),
    "lime": ("values", "values"),
    "interactions": ("values", "values"),
    "interaction_graph": ("main_effects", "main_effects"),
    "patterns": ("ranking", "ranking"),
    "validity": ("contributions", "contributions"),
    "train_continuous": ("metrics", "metrics"),
    "train_binary": ("metrics", "metrics"),
    "study_continuous": ("rankings", "rankings"),
    "study_binary": ("rankings", "rankings"),
}


def extract_archive(name, output_directory):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / name) as archive:
        archive.extractall(output_directory)
    return output_directory


def assert_json_contains(actual, expected, path):
    """Assert that `actual` has every value of `expected`. Objects in `actual` may have additional keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_json_contains(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_json_contains(actual[index], value, f"{path}/{index}")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-9, abs=1e-12), path
    else:
        assert actual == expected, path


def assert_values_close(actual, expected):
    pd.testing.assert_frame_equal(actual.reset_index(drop=True), pd.DataFrame(expected), rtol=1e-6, atol=1e-6)


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    return extract_archive("results.zip", tmp_path_factory.mktemp("results"))


@pytest.fixture(scope="module")
def cohort():
    return pd.read_parquet(FIXTURE_DIRECTORY / "cohort.parquet")


@pytest.mark.parametrize("name", MAIN_TABLES)
def test_result_loads_every_table_and_summary(results_directory, tmp_path, name):
    directory = results_directory / name
    result = shapward.load_result(directory)
    attribute, stem = MAIN_TABLES[name]
    actual = pd.DataFrame(getattr(result, attribute)).select_dtypes("float")
    expected = pd.read_parquet(directory / f"{stem}.parquet").select_dtypes("float")
    expected = expected.drop(columns=["error"] if name == "sage" else [])
    assert expected.size > 0
    np.testing.assert_array_equal(actual, expected)

    # Saving the loaded result reproduces every file only if loading lost nothing.
    result.save(tmp_path)
    for stored_path in directory.iterdir():
        saved_path = tmp_path / stored_path.name
        assert saved_path.is_file()
        if stored_path.suffix == ".parquet":
            actual, expected = pd.read_parquet(saved_path), pd.read_parquet(stored_path)
            pd.testing.assert_frame_equal(
                actual[expected.columns], expected, rtol=1e-12, obj=stored_path.name
            )
        elif stored_path.suffix == ".json":
            actual, expected = json.loads(saved_path.read_bytes()), json.loads(stored_path.read_bytes())
            assert_json_contains(actual, expected, stored_path.name)
        elif stored_path.suffix == ".npz":
            with np.load(saved_path) as actual, np.load(stored_path) as expected:
                np.testing.assert_equal(dict(actual), dict(expected))


@pytest.mark.parametrize("name", MAIN_TABLES)
def test_result_renders_report(results_directory, name):
    result = shapward.load_result(results_directory / name)
    html = result.report().html()
    assert "<svg" in html or "<img" in html
    if name.startswith("train"):
        assert f"{result.performance['value']:.2f}" in html
    else:
        assert ("metabolic" if name == "shapley_grouped" else "ward") in html


@pytest.mark.parametrize(
    "name", [name for name in MAIN_TABLES if name.startswith(("shapley", "interactions"))]
)
def test_result_is_valid_input_for_validity(results_directory, cohort, name):
    result = shapward.load_result(results_directory / name)
    if name == "shapley_multi_output":
        options, expected = {"outcome": "stage", "output_index": 2, "positive": [2]}, result.values["2"]
    else:
        options, expected = {"outcome": "score"}, result.values
    validity = shapward.validity(cohort, results_directory / name, rows="held-out", **options)
    assert list(validity.contributions) == list(expected)
    np.testing.assert_allclose(validity.contributions, expected, atol=1e-12)
    assert (validity["evidence"] != "model").any()


def test_shapley_result_reproduces_stored_patterns(results_directory, cohort):
    values, expected = (shapward.load_result(results_directory / name) for name in ("shapley", "patterns"))
    actual = shapward.patterns(cohort, values, "score", "held-out")
    assert actual.selected == expected.selected
    assert list(actual.findings["evidence"]) == list(expected.findings["evidence"])


def test_interactions_result_reproduces_tensor_and_stored_graph(results_directory):
    interactions = shapward.load_result(results_directory / "interactions")
    np.testing.assert_allclose(interactions.dense()[:5], EXPECTED_LIBRARY["interaction_tensor"], atol=1e-12)
    expected = shapward.load_result(results_directory / "interaction_graph")
    pd.testing.assert_frame_equal(shapward.interaction_graph(None, interactions).arrows, expected.arrows)


@pytest.mark.parametrize("name", EXPECTED_LIBRARY["models"])
def test_trained_model_reproduces_predictions(results_directory, cohort, name):
    directory, expected = results_directory / name, EXPECTED_LIBRARY["models"][name]["margins"]
    for model in (shapward.load_model(directory / "model.json"), shapward.load_result(directory).model):
        np.testing.assert_allclose(model.predict(cohort), expected, atol=1e-9)
    result = shapward.shapley(directory, cohort[:20], background=cohort[:50])
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, expected[:20], atol=1e-6)


@pytest.mark.parametrize("name", ["train_continuous", "study_continuous"])
def test_trained_model_identifies_training_rows(results_directory, cohort, name):
    directory = results_directory / name
    predictions = pd.read_parquet(directory / "predictions.parquet")
    test_rows = predictions[predictions["part"] == "test"]
    values = shapward.shapley(directory / "model.json", cohort, background=cohort[:50])
    performance = shapward.validity(cohort, values, "score", rows="held-out").performance
    assert performance["rows"] == len(test_rows) < len(cohort)
    assert performance["correlation"] == pytest.approx(
        shapward.load_result(directory).performance["correlation"], abs=1e-6
    )


def test_training_record_reproduces_split(results_directory, cohort):
    stored_result = shapward.load_result(results_directory / "train_continuous")
    # `record` is rejected unless the hash of the table equals the stored hash.
    retrained_result = shapward.train(cohort, record=stored_result.record)
    assert retrained_result.record["hashes"] == stored_result.record["hashes"]
    assert retrained_result.predictions["part"].equals(stored_result.predictions["part"])


def test_stored_table_retains_values_and_metadata():
    expected = EXPECTED_LIBRARY["stored_table"]
    table = shapward.read_table(FIXTURE_DIRECTORY / "stored_table.parquet")
    assert list(table) == expected["columns"]
    assert json.loads(table.to_json(orient="values")) == expected["rows"]
    assert table.attrs["id_column"] == "id"
    assert_json_contains(
        json.loads(json.dumps(table.attrs["value_labels"])), expected["attrs"]["value_labels"], ""
    )
    assert table["ward"].dtype == pd.CategoricalDtype(["surgery", "icu", "renal"], ordered=True)
    # The metadata declares -9999 a real value of `balance`. Without it, `shapley` raises TableError.
    model = shapward.load_model(lambda rows: rows["balance"], features=["balance", "age"])
    result = shapward.shapley(model, table)
    assert result.values["balance"].iloc[0] == pytest.approx(-9999 - table["balance"].mean())


@pytest.fixture(scope="module", params=["data_directory", "backup"])
def service(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    if request.param == "backup":
        process = run_command("restore", FIXTURE_DIRECTORY / "backup.zip", "--data-dir", directory / "data")
        assert process.returncode == 0, process.stderr
    else:
        extract_archive("data_directory.zip", directory / "data")
    # The harness removes inherited SHAPWARD_* variables, so retention is off and the fixtures never expire.
    with Service(directory, "serve", workers=1) as running_service:
        yield running_service


@pytest.mark.parametrize("tenant", TENANTS)
def test_service_returns_stored_resources_and_files(service, tenant):
    with service.create_http_client(TENANTS[tenant]["key"]) as http_client:
        for path, expected in TENANTS[tenant]["responses"].items():
            actual = http_client.get(path).raise_for_status().json()
            if path == "/v1/jobs":
                # Other tests add jobs, and the unfinished jobs advance.
                jobs = {job["id"]: job for job in actual["items"]}
                for job in expected["items"]:
                    fields = ("kind", "inputs", "options") if job["id"] in UNFINISHED_IDS else job
                    assert_json_contains(jobs[job["id"]], {name: job[name] for name in fields}, job["id"])
            else:
                assert_json_contains(actual, expected, path)
        for path, digest in TENANTS[tenant]["digests"].items():
            assert hashlib.sha256(http_client.get(path).raise_for_status().content).hexdigest() == digest, (
                path
            )


@pytest.mark.parametrize("tenant", TENANTS)
def test_service_retains_audit_entries(service, tenant):
    entries, path = {}, "/v1/audit?limit=200"
    with service.create_http_client(TENANTS[tenant]["key"]) as http_client:
        while path:
            page = http_client.get(path).raise_for_status().json()
            entries |= {entry["id"]: entry for entry in page["items"]}
            path = page["next"]
    expected = TENANTS[tenant]["audit"]
    assert_json_contains([entries[entry["id"]] for entry in expected], expected, "audit")


def test_service_enforces_stored_scopes_revocation_and_tenants(service):
    for key, method, status_code in [
        (EXPECTED_SERVICE["read_key"], "GET", 200),
        (EXPECTED_SERVICE["read_key"], "DELETE", 403),
        (EXPECTED_SERVICE["revoked_key"], "GET", 401),
        (TENANTS["cardiology"]["key"], "GET", 404),
        (DEFAULT_KEY, "DELETE", 409),  # Stored jobs derive from this data set.
    ]:
        with service.create_http_client(key) as http_client:
            assert http_client.request(method, f"/v1/datasets/{IDS['test']}").status_code == status_code


def test_service_replays_stored_idempotency_key(service):
    with service.create_http_client(DEFAULT_KEY) as http_client:
        response = http_client.post("/v1/jobs", **EXPECTED_SERVICE["idempotent_request"]).raise_for_status()
    assert response.headers["Idempotent-Replayed"] == "true"
    assert response.json()["id"] == IDS["shapley"]


def test_service_completes_unfinished_jobs(service):
    with shapward.Client(service.url, DEFAULT_KEY) as client:
        queued_result, partial_result = (
            client.result(client.wait(job_id, timeout=300)) for job_id in UNFINISHED_IDS
        )
    assert_values_close(queued_result.values, EXPECTED_SERVICE["queued_values"])
    assert_values_close(partial_result.marginal.values, EXPECTED_SERVICE["partial_values"])


@pytest.mark.parametrize("name", ["shapley", "shapley_joined", "shapley_trained", "validity"])
def test_service_reproduces_job_from_stored_inputs(service, name):
    with shapward.Client(service.url, DEFAULT_KEY) as client:
        job = client.get(IDS[name])
        expected = client.result(job)
        actual = client.result(client.wait(client.submit(job["kind"], **job["inputs"], **job["options"])))
    attribute = "contributions" if name == "validity" else "values"
    pd.testing.assert_frame_equal(getattr(actual, attribute), getattr(expected, attribute), atol=1e-9)


def test_service_rejects_stored_table_with_suspect_codes(service):
    with (
        shapward.Client(service.url, DEFAULT_KEY) as client,
        pytest.raises(shapward.TableError, match="9999"),
    ):
        client.submit("shapley", model=IDS["model"], data=IDS["suspect_codes"])


def test_service_renders_report_of_stored_job(service):
    with service.create_http_client(DEFAULT_KEY) as http_client:
        assert "ward" in http_client.get(f"/v1/jobs/{IDS['sage']}/files/report.html").raise_for_status().text
