"""`POST /v1/explanations` returns the library's values synchronously, as JSON and as FHIR."""

import gc
import json
import random
import signal
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import anyio
import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import schemathesis
import xgboost
from fhirclient.models.bundle import Bundle
from fhirclient.models.observation import Observation
from fhirclient.models.riskassessment import RiskAssessment
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import LinearSVC

import shapward
from shapward.tables import write_frame
from shapward_gateway.sandbox import explanation_process, process_pool
from shapward_jobs.database.schema import generate_id
from shapward_jobs.errors import QuotaError
from shapward_jobs.job_spec import RELEASE_VERSION
from shapward_jobs.runtime.input_loader import InputLoader
from shapward_jobs.runtime.processes import kill_child
from shapward_jobs.settings import Settings
from shapward_jobs.storage.factory import open_store
from tests.service.conftest import upload_inputs
from tests.support.service import wait_until

EXPLANATIONS_PATH = "/v1/explanations"
NUMERIC_FEATURES = ["age", "pulse", "urea"]
ROW = {"age": 0.5, "pulse": -1, "urea": None, "unit": "ICU"}


@pytest.fixture(scope="module")
def classifier_inputs(embedded_service):
    """Upload a table with a categorical column and missing values, and a classifier fitted to it."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(rng.normal(size=(200, 3)), columns=NUMERIC_FEATURES)
    table["unit"] = pd.Categorical(rng.choice(["renal", "ICU", "stroke"], 200))
    score = table.age + table.pulse * table.urea + (table.unit == "ICU") + rng.normal(size=200)
    complete_table = table.copy()
    table.loc[::4, "urea"] = np.nan
    model = lightgbm.LGBMClassifier(n_estimators=20, min_child_samples=5, n_jobs=1, verbose=-1)
    model.fit(table, score > 0)
    client = embedded_service.client
    ids = {"model": client.upload_model(model)["id"], "background": client.upload_dataset(table)["id"]}
    return SimpleNamespace(table=table, complete_table=complete_table, score=score, model=model, ids=ids)


def collect_field(response_body, field):
    return np.array([explanation[field] for explanation in response_body["explanations"]])


def assert_matches_library(response_body, result):
    assert np.abs(result.values.to_numpy()).max() > 0
    for field in ("values", "errors"):
        actual = pd.DataFrame(list(collect_field(response_body, field)))
        assert list(actual) == list(result.groups)
        np.testing.assert_array_equal(actual.to_numpy().ravel(), getattr(result, field).to_numpy().ravel())
    assert (
        collect_field(response_body, "base_value").tolist()
        == np.tile(result.base_value, len(result.values)).tolist()
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": {"labs": ["pulse", "urea"]}},
        {"groups": 2},
        {"method": "tree-path"},
        {"output": "response", "seed": 3},
        {"method": "conditional", "tolerance": 0.1},
    ],
    ids=str,
)
def test_uncached_and_cached_explanations_match_library(embedded_service, classifier_inputs, options):
    for rows in (classifier_inputs.table[:3], classifier_inputs.table[8:9], classifier_inputs.table[:3]):
        response_body = embedded_service.client.explain(rows=rows, **classifier_inputs.ids, **options)
        assert_matches_library(
            response_body,
            shapward.shapley(classifier_inputs.model, rows, background=classifier_inputs.table, **options),
        )
        np.testing.assert_allclose(
            collect_field(response_body, "margin"), classifier_inputs.model.predict(rows, raw_score=True)
        )
        np.testing.assert_allclose(
            collect_field(response_body, "probability"), classifier_inputs.model.predict_proba(rows)[:, 1]
        )
        totals = collect_field(response_body, "base_value") + [
            sum(values.values()) for values in collect_field(response_body, "values")
        ]
        np.testing.assert_allclose(totals, collect_field(response_body, response_body["output"]), atol=1e-5)


def test_read_scope_permits_explanations(embedded_service, classifier_inputs):
    with shapward.Client(
        embedded_service.url, embedded_service.create_api_key("read", "default")
    ) as read_only_client:
        assert read_only_client.explain(rows=ROW, **classifier_inputs.ids) == embedded_service.client.explain(
            rows=ROW, **classifier_inputs.ids
        )


def test_client_sends_missing_values_as_null_and_rejects_infinity(embedded_service, classifier_inputs):
    reference_response = embedded_service.client.explain(rows=ROW, **classifier_inputs.ids)
    for rows in (pd.Series(ROW | {"urea": pd.NA}), [ROW | {"urea": np.float32("nan"), "pulse": np.int8(-1)}]):
        assert embedded_service.client.explain(rows=rows, **classifier_inputs.ids) == reference_response
    with pytest.raises(shapward.TableError, match="infinite"):
        embedded_service.client.explain(rows=ROW | {"urea": np.inf}, **classifier_inputs.ids)
    with pytest.raises(shapward.OptionError, match="Upload"):
        embedded_service.client.explain(classifier_inputs.model, ROW, background=classifier_inputs.table)
    rows_with_timestamp = classifier_inputs.table[:1].assign(admitted=pd.Timestamp("2020-01-01"))
    assert embedded_service.client.explain(rows=rows_with_timestamp, **classifier_inputs.ids)["explanations"]


def test_columns_match_by_name_and_extra_columns_are_ignored(embedded_service, classifier_inputs):
    unnormalized_row = {"note": "seen at noon", "UNIT": "icu", "Urea": None, "pulse": "-1", "age": 0.5}
    reference_response, unnormalized_response = (
        embedded_service.client.explain(rows=row, **classifier_inputs.ids) for row in (ROW, unnormalized_row)
    )
    assert unnormalized_response == reference_response
    missing_code_response = embedded_service.client.explain(
        rows=ROW | {"urea": -9999}, missing_codes=[-9999], **classifier_inputs.ids
    )
    assert missing_code_response == reference_response
    assert reference_response["notes"] == []


def test_extrapolation_requires_the_option(embedded_service, classifier_inputs):
    request = {"rows": ROW | {"age": 67}, **classifier_inputs.ids}
    with pytest.raises(shapward.TableError, match=r"'age' is 67.*allow_extrapolation"):
        embedded_service.client.explain(**request)
    assert "'age'" in embedded_service.client.explain(**request, allow_extrapolation=True)["notes"][0]


def test_missing_codes_of_the_background_apply_to_rows(embedded_service, classifier_inputs):
    client = embedded_service.client
    background = client.upload_dataset(
        pl.from_pandas(classifier_inputs.table.fillna({"urea": -1})), missing_codes={"urea": [-1]}
    )
    expected, actual = (
        client.explain(classifier_inputs.ids["model"], rows, background=background)
        for rows in (ROW, pl.DataFrame([ROW | {"urea": -1}]))
    )
    assert actual == expected


def test_model_without_feature_names_uses_background_column_order(embedded_service, classifier_inputs):
    model = LinearRegression().fit(
        classifier_inputs.complete_table[NUMERIC_FEATURES].to_numpy(), classifier_inputs.score
    )
    client = embedded_service.client
    uploaded_model, background = (
        client.upload_model(model),
        client.upload_dataset(classifier_inputs.complete_table.drop(columns="unit")),
    )
    response_body = client.explain(uploaded_model, {"urea": 3, "age": 1, "pulse": 2}, background=background)
    (explanation,) = response_body["explanations"]
    assert explanation["margin"] == pytest.approx(model.predict([[1, 2, 3]])[0])
    expected_values = model.coef_ * ([1, 2, 3] - classifier_inputs.complete_table[NUMERIC_FEATURES].mean())
    assert explanation["values"] == pytest.approx(expected_values.to_dict())
    assert explanation["probability"] is None


def test_unseen_category_does_not_affect_later_pipeline_explanations(embedded_service, classifier_inputs):
    table = classifier_inputs.complete_table.astype({"unit": str})[:60]
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["unit"]), remainder="passthrough"
    )
    model = make_pipeline(encoder, LogisticRegression()).fit(table, classifier_inputs.score[:60] > 0)
    uploaded_model, background = (
        embedded_service.client.upload_model(model),
        embedded_service.client.upload_dataset(table),
    )
    for unit in ("ICU", "burns", "ICU"):
        rows = table[:1].assign(unit=unit)
        response_body = embedded_service.client.explain(
            uploaded_model, rows, background=background, allow_extrapolation=True
        )
        assert_matches_library(response_body, shapward.shapley(model, rows, background=table))
        np.testing.assert_allclose(
            collect_field(response_body, "probability"), model.predict_proba(rows)[:, 1]
        )


def test_training_job_is_accepted_as_model_and_requires_confounders(embedded_service, sample_inputs):
    client, options = (
        embedded_service.client,
        {"outcome": "stay", "confounders": ["sodium"], "n_estimators": 20},
    )
    data = client.upload_dataset(sample_inputs.csv)
    job = client.submit("train", data=data, max_depth=3, folds=3, **options)
    client.wait(job)
    rows = sample_inputs.table[:2]
    response_body = client.explain(job, rows, background=data)
    assert_matches_library(
        response_body, shapward.shapley(client.result(job), rows, background=sample_inputs.table)
    )
    with pytest.raises(shapward.TableError, match="sodium"):
        client.explain(job, rows.drop(columns="sodium"), background=data)


def test_each_class_has_explanation_and_prediction(embedded_service, classifier_inputs):
    model = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(
        classifier_inputs.table[NUMERIC_FEATURES], pd.qcut(classifier_inputs.score, 3, False)
    )
    ids, rows = (
        classifier_inputs.ids | {"model": embedded_service.client.upload_model(model)},
        classifier_inputs.table[:2],
    )
    response_body = embedded_service.client.explain(rows=rows, **ids)
    assert_matches_library(response_body, shapward.shapley(model, rows, background=classifier_inputs.table))
    assert collect_field(response_body, "row").tolist() == [0, 0, 0, 1, 1, 1]
    probabilities = model.predict_proba(rows[NUMERIC_FEATURES])
    np.testing.assert_allclose(collect_field(response_body, "probability"), probabilities.ravel(), atol=1e-6)
    last_class_response = embedded_service.client.explain(rows=rows, output_index=2, **ids)
    assert last_class_response["explanations"] == response_body["explanations"][2::3]

    subjects = ["Patient/a", "Patient/b"]
    bundle = Bundle(
        embedded_service.client.explain(rows=rows, fhir=True, subjects=subjects, outcome="Grade", **ids)
    )
    for entry, subject, expected in zip(bundle.entry, subjects, probabilities, strict=True):
        assert isinstance(entry.resource, RiskAssessment) and entry.resource.subject.reference == subject
        actual_probabilities = {
            prediction.outcome.text: prediction.probabilityDecimal / 100
            for prediction in entry.resource.prediction
        }
        assert actual_probabilities == pytest.approx({f"Grade: {k}": expected[k] for k in range(3)}, abs=1e-6)
    single_class_resource = embedded_service.client.explain(
        rows=rows[:1], fhir=True, subjects=subjects[:1], outcome="Grade", output_index=1, **ids
    )
    assert single_class_resource["prediction"][0]["outcome"]["text"] == "Grade: 1"


@pytest.mark.parametrize(
    ("accept_header", "expected_content_type"),
    [
        ("application/json;q=0.5, application/fhir+json", "application/fhir+json"),
        ("application/fhir+json;q=1.0, application/json", "application/fhir+json"),
        ("application/fhir+json; q=0, */*", "application/json"),
    ],
)
def test_accept_quality_values_select_content_type(
    embedded_service, classifier_inputs, accept_header, expected_content_type
):
    body = {**classifier_inputs.ids, "rows": [ROW], "subjects": ["Patient/7"]}
    with embedded_service.create_http_client() as http:
        assert (
            http.post(EXPLANATIONS_PATH, json=body, headers={"Accept": accept_header}).headers["Content-Type"]
            == expected_content_type
        )


def test_notes_missing_value_absent_from_background(embedded_service, classifier_inputs):
    (note,) = embedded_service.client.explain(rows=[ROW | {"pulse": None}], **classifier_inputs.ids)["notes"]
    assert "never in the background: 'pulse'." in note


def test_single_row_returns_fhir_risk_assessment(embedded_service, classifier_inputs):
    body = {**classifier_inputs.ids, "rows": [ROW], "subjects": ["Patient/7"], "outcome": "Death in hospital"}
    with embedded_service.create_http_client() as http:
        (json_explanation,) = http.post(EXPLANATIONS_PATH, json=body).json()["explanations"]
        response = http.post(
            EXPLANATIONS_PATH, json=body, headers={"Accept": "application/fhir+json; fhirVersion=4.0"}
        )
        no_subject_response = http.post(
            EXPLANATIONS_PATH, json=body | {"subjects": None}, headers={"Accept": "application/fhir+json"}
        )
    assert no_subject_response.status_code == 422 and "subjects" in no_subject_response.json()["detail"]
    assert response.headers["Content-Type"] == "application/fhir+json"
    assessment = RiskAssessment(response.json())
    (prediction,) = assessment.prediction
    assert (assessment.subject.reference, prediction.outcome.text) == ("Patient/7", "Death in hospital")
    assert prediction.probabilityDecimal == pytest.approx(100 * json_explanation["probability"])
    basis = assessment.basis[0].resolved(Observation)
    contributions = {component.code.text: component.valueQuantity.value for component in basis.component}
    assert contributions["Contribution of age"] == json_explanation["values"]["age"]
    assert sum(contributions.values()) == pytest.approx(basis.valueQuantity.value, abs=1e-5)
    assert (basis.valueQuantity.value, basis.valueQuantity.unit) == (json_explanation["margin"], "log-odds")


@pytest.mark.parametrize("model_class", [LinearRegression, LinearSVC])
def test_fhir_does_not_report_score_as_probability(embedded_service, classifier_inputs, model_class):
    model = model_class().fit(
        classifier_inputs.complete_table[NUMERIC_FEATURES], (classifier_inputs.score > 0).astype(int)
    )
    client = embedded_service.client
    ids = {
        "model": client.upload_model(model),
        "background": client.upload_dataset(classifier_inputs.complete_table),
    }
    resource = client.explain(
        rows=classifier_inputs.complete_table[:1], fhir=True, subjects=["Patient/7"], **ids
    )
    (prediction,) = RiskAssessment(resource).prediction
    assert prediction.probabilityDecimal is None and "not a probability" in prediction.rationale


def test_fhir_does_not_report_onnx_decision_score_as_probability(embedded_service, classifier_inputs):
    table, client = classifier_inputs.complete_table[NUMERIC_FEATURES], embedded_service.client
    rows = table.to_numpy(np.float32)
    estimator = SGDClassifier(random_state=0).fit(rows, (classifier_inputs.score > 0).astype(int))
    model = shapward.load_model(to_onnx(estimator, rows[:1]), features=NUMERIC_FEATURES)
    ids = {"model": client.upload_model(model), "background": client.upload_dataset(table)}
    resource = client.explain(rows=table[:1], fhir=True, subjects=["Patient/7"], **ids)
    (prediction,) = RiskAssessment(resource).prediction
    assert prediction.probabilityDecimal is None and "not a probability" in prediction.rationale


@pytest.mark.parametrize(
    ("body_overrides", "expected_status", "expected_message"),
    [
        ({"rows": [{"age": 1}]}, 422, "'pulse', 'urea', 'unit'"),
        ({"rows": [ROW, {"age": 1, "pulse": 1, "uera": 1, "unit": "ICU"}]}, 422, "must contain 'urea'"),
        ({"rows": [ROW | {"age": "<0.1"}]}, 422, "'<0.1'"),
        ({"rows": [ROW | {"age": -9999}]}, 422, "missing_codes"),
        ({"rows": [ROW | {"age": float("inf")}]}, 422, "finite"),
        ({"rows": [ROW | {"age": 10**400}]}, 422, "rows"),
        ({"rows": [ROW | {"age": [1]}]}, 422, "rows"),
        ({"rows": [ROW | {"unit": "\ud800"}]}, 422, "Unicode"),
        ({"rows": [{}]}, 422, "missing column"),
        ({"rows": []}, 422, "rows"),
        ({"rows": [ROW] * 101}, 413, "limited to 100 rows"),
        ({"background": None}, 422, "background"),
        ({"background": "dataset_0"}, 404, "background"),
        ({"groups": {"\ud800": ["age"]}}, 422, "Unicode"),
        ({"groups": {"labs": ["sodium"]}}, 422, "'sodium'"),
        ({"output_index": 0}, 422, "class 1"),
        ({"subjects": ["Patient/1", "Patient/2"]}, 422, "subjects has 2"),
        ({"by": "unit"}, 422, "no such field"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_rejects_invalid_input_with_specific_message(
    embedded_service, classifier_inputs, body_overrides, expected_status, expected_message
):
    body = json.dumps({**classifier_inputs.ids, "rows": [ROW], **body_overrides})
    with embedded_service.create_http_client() as http:
        response = http.post(EXPLANATIONS_PATH, content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == expected_status and expected_message in response.json()["detail"], (
        response.text
    )


EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -9999,
    1e308,
    -1e39,
    2**63 - 1,
    2**70,
    1e-320,
    "",
    " ",
    "1",
    "inf",
    "\0",
    "é",
    "ICU",
]
EDGE_CASE_NAMES = [*ROW, "AGE", "", " ", "0", "id", "\0"]
EDGE_CASE_OPTIONS = {
    "method": ["conditional", "kernel", "tree-path"],
    "output": ["response"],
    "output_index": [0, 1, 10**30],
    "groups": [1, 10**30, "brain-16", {}, {"": ["age"]}, {"g": []}, {"g": None}],
    "missing_codes": [[], [None], [True], [-9999, "ICU"], {"age": [1]}, {"zz": []}, {"*": [""]}],
}


def test_fuzzed_requests_return_200_or_422_and_match_schema(embedded_service, classifier_inputs):
    client, rng = embedded_service.client, random.Random(0)
    poisson_model = PoissonRegressor().fit(
        classifier_inputs.complete_table[NUMERIC_FEATURES], classifier_inputs.score.abs()
    )
    tree_model = xgboost.XGBRegressor(n_estimators=3, enable_categorical=True).fit(
        classifier_inputs.table, classifier_inputs.score
    )
    models = [
        classifier_inputs.ids["model"],
        *(client.upload_model(model)["id"] for model in (poisson_model, tree_model)),
    ]
    backgrounds = [
        client.upload_dataset(table)["id"]
        for table in (classifier_inputs.complete_table, classifier_inputs.complete_table[:1])
    ]
    operation = schemathesis.openapi.from_url(f"{embedded_service.url}/openapi.json")[EXPLANATIONS_PATH][
        "POST"
    ]
    status_counts = Counter()
    with embedded_service.create_http_client() as http:
        for iteration in range(300):
            rows = [
                ROW | {"urea": 0, rng.choice(EDGE_CASE_NAMES): rng.choice(EDGE_CASE_VALUES)}
            ] * rng.choice([1, 2])
            body = {"model": rng.choice(models), "background": rng.choice(backgrounds), "rows": rows}
            body |= {
                name: rng.choice(EDGE_CASE_OPTIONS[name])
                for name in rng.sample(list(EDGE_CASE_OPTIONS), iteration % 3)
            }
            body |= {"max_rounds": 8, "subjects": ["Patient/1"] * len(rows)}
            response = http.post(
                EXPLANATIONS_PATH,
                json=body,
                headers={"Accept": "application/fhir+json"} if iteration % 2 else {},
            )
            assert response.status_code in (200, 422), body
            status_counts[response.status_code] += 1
            assert operation.is_valid_response(response), body
            if response.is_success and iteration % 2:
                (Bundle if len(rows) > 1 else RiskAssessment)(response.json())
    assert min(status_counts[200], status_counts[422]) > 50


def test_request_rows_are_not_stored_or_logged(embedded_service, classifier_inputs):
    marker = "Zebulon-Quillfeather"
    embedded_service.client.explain(
        rows=ROW | {"name": marker}, fhir=True, subjects=[f"Patient/{marker}"], **classifier_inputs.ids
    )
    with pytest.raises(shapward.TableError, match=marker):
        embedded_service.client.explain(rows=ROW | {"age": marker}, **classifier_inputs.ids)
    files = [
        embedded_service.log_path,
        *(path for path in embedded_service.data_dir.rglob("*") if path.is_file()),
    ]
    assert len(files) > 3 and not [path for path in files if marker.encode() in path.read_bytes()]


@pytest.mark.parametrize("erased_input", ["model", "background"])
def test_cached_explainer_returns_404_for_other_tenant_or_erased_input(service, sample_inputs, erased_input):
    input_ids = upload_inputs(service.client, sample_inputs)
    ids = {"model": input_ids["model"], "background": input_ids["data"]}
    body = {**ids, "rows": sample_inputs.table[:1].to_dict("records")}
    with (
        service.create_http_client() as owner_http,
        service.create_http_client(service.create_api_key()) as other_tenant_http,
    ):
        assert owner_http.post(EXPLANATIONS_PATH, json=body).status_code == 200
        assert other_tenant_http.post(EXPLANATIONS_PATH, json=body).status_code == 404
        service.client.delete(ids[erased_input])
        assert owner_http.post(EXPLANATIONS_PATH, json=body).status_code == 404


def test_explanation_is_not_blocked_by_upload_processes(embedded_service, classifier_inputs, sample_inputs):
    embedded_service.client.upload_dataset(sample_inputs.csv)
    file_processes = embedded_service.find_children("shapward_gateway.sandbox.file_process")
    with ThreadPoolExecutor(len(file_processes)) as pool:
        try:
            for file_process in file_processes:
                file_process.send_signal(signal.SIGSTOP)
            upload_futures = [
                pool.submit(embedded_service.client.upload_dataset, sample_inputs.csv) for _ in file_processes
            ]
            assert embedded_service.client.explain(rows=ROW, **classifier_inputs.ids)["explanations"]
            assert not any(future.done() for future in upload_futures)
        finally:
            for file_process in file_processes:
                file_process.send_signal(signal.SIGCONT)
    assert all(future.result()["rows"] == 300 for future in upload_futures)


def test_concurrency_is_limited_per_tenant_and_explanations_time_out(tmp_path, monkeypatch):
    blocked_children, unblock_event = [], threading.Event()

    def drop_request(child, _):
        """Block before the explanation timeout starts. The child receives nothing, so it never responds."""
        blocked_children.append(child)
        unblock_event.wait()

    monkeypatch.setattr(process_pool, "EXPLANATION_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(process_pool, "write_line", drop_request)
    sandbox, errors = process_pool.Sandbox(Settings(data_dir=tmp_path)), []

    async def send_request(tenant):
        with pytest.raises(shapward.ShapwardError) as error:
            await sandbox.explain_rows(tenant)
        errors.append((tenant, error.type))

    async def send_concurrent_requests():
        async with anyio.create_task_group() as requests:
            try:
                for tenant in "aab":
                    requests.start_soon(send_request, tenant)
                await anyio.to_thread.run_sync(wait_until, lambda: len(blocked_children) == 3)
                monkeypatch.setattr(process_pool, "QUEUE_TIMEOUT_SECONDS", 0.01)
                await send_request("a")
            finally:
                unblock_event.set()

    anyio.run(send_concurrent_requests)
    for child in sandbox._file_pool.idle_processes + sandbox._explanation_pool.idle_processes:
        kill_child(child)
    assert errors[0] == ("a", QuotaError)
    assert sorted(errors[1:]) == [(tenant, shapward.LimitError) for tenant in "aab"]


@pytest.fixture
def explanation_harness(tmp_path, sample_inputs, request, monkeypatch):
    """Run the explanation process's tasks in this process. An indirect parameter sets the cache limits."""
    for name, value in ({"MAX_MEMORY_MB": 1 << 20} | getattr(request, "param", {})).items():
        monkeypatch.setattr(explanation_process, name, value)
    store = open_store(Settings(data_dir=tmp_path))
    store.initialize_store()
    write_frame(sample_inputs.table, tmp_path / "table")
    store.put_path(tmp_path / "table", "background")
    store.write_bytes("model", sample_inputs.model_file.read_bytes())
    resource_types = {"model": "model", "background": "dataset"}
    inputs = {
        name: {"id": generate_id(resource_type), "path": name}
        for name, resource_type in resource_types.items()
    }
    tasks = explanation_process.ExplanationHandler(InputLoader(store))

    def run_explanation(**options):
        job_spec = {"release": RELEASE_VERSION, "kind": "shapley", "options": options, "inputs": inputs}
        tasks.explain(job_spec, sample_inputs.table[:1].to_dict("records"), None)
        return weakref.ref(list(tasks._cache.copy_entries().values())[-1][1])

    return SimpleNamespace(store=store, tasks=tasks, run_explanation=run_explanation)


@pytest.mark.parametrize("erased_input", ["model", "background"])
def test_erased_inputs_are_evicted_from_memory(explanation_harness, erased_input):
    explainer_ref = explanation_harness.run_explanation()
    input_ref = weakref.ref(getattr(explainer_ref(), f"_{erased_input}"))
    explanation_harness.tasks.evict_deleted_inputs()
    assert explanation_harness.run_explanation()() is explainer_ref() is not None
    explanation_harness.store.remove_path(erased_input)
    explanation_harness.tasks.evict_deleted_inputs()
    assert explainer_ref() is None and input_ref() is None


@pytest.mark.parametrize(
    ("explanation_harness", "expected_seeds"),
    [({"MAX_CACHED_EXPLAINERS": 2}, [0, 2]), ({"MAX_MEMORY_MB": 1}, [2])],
    indirect=["explanation_harness"],
)
def test_least_recently_used_explainer_is_evicted(explanation_harness, expected_seeds):
    explainers = {seed: explanation_harness.run_explanation(seed=seed) for seed in (0, 1, 0, 2)}
    gc.collect()
    assert [seed for seed, explainer in explainers.items() if explainer()] == expected_seeds
