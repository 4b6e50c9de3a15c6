"""`Client` against a running service, and its retry logic against a mock HTTP server."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestRegressor

import shapward
from tests.models.cohorts import assert_close, make_cohort, make_target
from tests.models.test_shipped_models import CATEGORY_CASES
from tests.service.conftest import assert_results_equal, upload_inputs
from tests.support.servers import find_free_ports


def test_paths_dataframes_in_memory_models_and_ids_give_equal_results(embedded_service, sample_inputs):
    client, expected = embedded_service.client, shapward.shapley(sample_inputs.model, sample_inputs.csv)
    ids = upload_inputs(client, sample_inputs)
    reordered_table = sample_inputs.table.set_index("patient_id").iloc[:, ::-1]
    for model, data in [
        (sample_inputs.model_file, str(sample_inputs.csv)),
        (sample_inputs.model, reordered_table),
        (shapward.load_model(sample_inputs.model), ids["data"]),
        (client.get(ids["model"]), client.get(ids["data"])),
    ]:
        assert_results_equal(client.shapley(model, data), expected)


def test_upload_preserves_model_missing_value_and_accepts_arrays(embedded_service, sample_inputs):
    rows = sample_inputs.table[sample_inputs.features].to_numpy(copy=True)
    rows[::3, 0] = -1
    outcome = sample_inputs.table.stay.to_numpy()
    model = xgboost.XGBRegressor(n_estimators=5, max_depth=2, missing=-1, n_jobs=1).fit(rows, outcome)
    result = embedded_service.client.shapley(model, rows)
    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, model.predict(rows), atol=1e-4)
    assert_results_equal(
        embedded_service.client.sage(model, rows, outcome=outcome),
        shapward.sage(model, rows, outcome=outcome),
    )


@pytest.mark.parametrize("library", ["lightgbm", "scikit-learn", "onnx"])
def test_service_runs_models_of_other_libraries(embedded_service, sample_inputs, library):
    rows, outcome = (
        sample_inputs.table[sample_inputs.features][:60].astype("float32"),
        sample_inputs.table.stay[:60],
    )
    if library == "lightgbm":
        model = lightgbm.LGBMRegressor(n_estimators=5, min_child_samples=5, verbose=-1, n_jobs=1).fit(
            rows, outcome
        )
    else:
        model = RandomForestRegressor(3, max_depth=3, random_state=0).fit(rows, outcome)
    if library == "onnx":
        onnx_bytes = to_onnx(model, rows.to_numpy()[:1]).SerializeToString()
        model = shapward.load_model(onnx_bytes, features=sample_inputs.features)
    inputs = {"model": model, "data": rows[:3], "background": rows}
    assert_results_equal(embedded_service.client.shapley(**inputs), shapward.shapley(**inputs))


def test_warns_when_join_drops_rows(embedded_service, sample_inputs):
    partial_tables = [sample_inputs.table.iloc[:50, :4], sample_inputs.table.iloc[1:50, [0, 4, 5, 6]]]
    with pytest.warns(UserWarning, match="excluded"):
        assert len(embedded_service.client.shapley(sample_inputs.model, partial_tables).values) == 49


def test_outcome_series_does_not_overwrite_column_of_same_name(embedded_service, sample_inputs):
    outcome = sample_inputs.table.stay.rename("age").sample(frac=1, random_state=0)
    expected = shapward.sage(sample_inputs.model, sample_inputs.table, outcome="stay")
    assert_results_equal(
        embedded_service.client.sage(sample_inputs.model, sample_inputs.table, outcome=outcome), expected
    )


def test_job_reuses_values_and_data_of_earlier_job(service, sample_inputs):
    client, ids = service.client, upload_inputs(service.client, sample_inputs)
    values = client.shapley(**ids)
    expected = shapward.validity(sample_inputs.table, values, "stay", rows="training").table
    job = client.submit("validity", values=values, outcome="stay", rows="training")
    assert job["inputs"]["data"] == ids["data"]
    client.wait(job)
    pd.testing.assert_frame_equal(client.result(job).table, expected)

    # A cascading delete of the model reaches derived jobs even after the intermediate job is deleted.
    client.delete(job["inputs"]["values"])
    client.delete(ids["model"], cascade=True)
    with pytest.raises(shapward.ServiceError, match="no job"):
        client.get(job["id"])


def test_client_uploads_value_arrays(embedded_service, sample_inputs):
    data = sample_inputs.table[sample_inputs.features][:80]
    interactions = embedded_service.client.interactions(sample_inputs.model, data)
    tensor = shapward.interactions(sample_inputs.model, data).dense()
    assert (interactions.dense() == tensor).all()
    pd.testing.assert_frame_equal(
        embedded_service.client.interaction_graph(data, tensor).edges,
        shapward.interaction_graph(data, tensor).edges,
    )
    values = tensor.sum(axis=2)
    assert embedded_service.client.patterns(data, values).selected == shapward.patterns(data, values).selected


def test_client_raises_library_exception_types(embedded_service, sample_inputs, tmp_path):
    client = embedded_service.client
    with pytest.raises(shapward.TableError, match="pulse"):
        client.shapley(sample_inputs.model, sample_inputs.table.drop(columns="pulse"))
    with pytest.raises(shapward.OptionError, match="sede"):
        client.shapley(sample_inputs.model, sample_inputs.table, sede=1)
    with pytest.raises(shapward.ModelError, match="function"):
        client.shapley(lambda table: table.age, sample_inputs.table)
    with pytest.raises(shapward.ModelError, match="absent"):
        client.shapley(tmp_path / "absent.json", sample_inputs.table)
    with pytest.raises(shapward.OptionError, match="not computed on a service"):
        client.patterns(None, shapward.shapley(sample_inputs.model, sample_inputs.table))
    with pytest.raises(shapward.ServiceError, match="key"):
        next(shapward.Client(embedded_service.url, "guess").list("jobs"))
    with pytest.raises(shapward.ServiceError, match="No response"):
        next(shapward.Client(f"http://127.0.0.1:{find_free_ports(1)[0]}", "key", patience=0.3).list("jobs"))


@pytest.fixture
def mock_server():
    """Yield a client of a mock server, the list of statuses to respond with, and the received requests.

    A status of None closes the connection without a response.
    """
    response_statuses, received_requests = [], []

    class MockHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            received_requests.append((self.headers["Idempotency-Key"], body))
            if status := response_statuses.pop(0):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(b'{"id": "x"}')

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), MockHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield (
            shapward.Client(f"http://127.0.0.1:{server.server_port}", "key"),
            response_statuses,
            received_requests,
        )
        server.shutdown()


def test_client_retries_reads_during_outage(mock_server):
    client, response_statuses, _ = mock_server
    response_statuses += [502, None, 503, 200]
    assert client.get("job_1") == {"id": "x"}


def test_upload_retry_resends_full_body_with_same_idempotency_key(mock_server, sample_inputs):
    client, response_statuses, received_requests = mock_server
    response_statuses += [503, None, 201, 201]
    client.upload_dataset(sample_inputs.csv)
    client.upload_dataset(sample_inputs.csv)
    keys, bodies = zip(*received_requests, strict=True)
    assert [sample_inputs.csv.read_bytes() in body for body in bodies] == [True] * 4
    assert keys[0] == keys[1] == keys[2] != keys[3]


@pytest.mark.parametrize("case", ["calibrated lightgbm", "xgboost pipeline"])
def test_service_runs_boosters_inside_sklearn_models(embedded_service, case):
    target_type, estimator = CATEGORY_CASES[case]
    table, outcome = make_cohort(with_ward=True)
    estimator.fit(table, make_target(outcome, target_type))
    result = embedded_service.client.shapley(estimator, table[:12], background=table[:20], output="response")
    assert_close(result.values.sum(axis=1) + result.base_value, estimator.predict_proba(table[:12])[:, 1])
