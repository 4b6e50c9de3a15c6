"""Generate the compatibility fixtures of a release from simulated data.

Run it once per release, with that release and its development dependencies installed:

    python tests/compatibility/generate_fixtures.py tests/compatibility/release_0_1_0

Never regenerate the fixtures of an earlier release with later code. Shapward is used only through its
documented Python functions, CLI and HTTP API. The one direct write to a stored file replaces the host name
in the database. The API keys in `service.json` are valid only for these fixtures.

    results.zip           one results directory per case, including the trained models
    cohort.parquet        the simulated input, written by pandas
    stored_table.parquet  a table in Shapward's stored format
    data_directory.zip    the data directory of a stopped service
    backup.zip            the output of `shapward backup` for that data directory
    library.json          expected values for the trained models and the stored table
    service.json          API keys, and expected HTTP responses and job outputs
"""

import hashlib
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import xgboost
from onnx import TensorProto, helper

import shapward
import shapward.tables

FEATURES = ["age", "bmi", "ldl", "ward"]
WARDS = ["surgery", "icu", "renal"]
GROUPS = {"metabolic": ["bmi", "ldl"]}
TREE_PARAMETERS = {"n_estimators": 8, "max_depth": 3, "n_jobs": 1, "enable_categorical": True}
TRAIN_OPTIONS = {"features": FEATURES, "n_estimators": 12, "learning_rate": 0.3, "max_depth": 2, "folds": 3}
STUDY_OPTIONS = TRAIN_OPTIONS | {"background_rows": 40, "explained_rows": 60, "tolerance": 0.2}
COMMAND = [sys.executable, "-m", "shapward_cli"]
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("SHAPWARD_")}


def simulate_table(row_count=300):
    rng = np.random.default_rng(0)
    latent_values = rng.normal(size=(row_count, 4)) + 0.5 * rng.normal(size=(row_count, 1))
    numeric_values = (latent_values * [10, 4, 20, 12] + [60, 27, 120, 130]).round(2)
    table = pd.DataFrame(numeric_values, columns=["age", "bmi", "ldl", "pressure"])
    table.insert(0, "id", [f"{index:05}" for index in range(row_count)])
    table.loc[rng.random(row_count) < 0.1, "ldl"] = np.nan
    table["ward"] = pd.Categorical(rng.choice(WARDS, row_count), WARDS)
    signal = (
        1.5 * latent_values[:, 0] + latent_values[:, 1] * (latent_values[:, 0] > 0) + (table["ward"] == "icu")
    )
    table["score"] = (signal + 0.7 * rng.normal(size=row_count)).round(3)
    table["event"] = np.where(signal + 0.7 * rng.logistic(size=row_count) > 0.5, "yes", "no")
    table["stage"] = np.digitize(table["score"], [-0.5, 1.5])
    return table


def fit_model(model_class, table, outcome):
    return model_class(**TREE_PARAMETERS).fit(table[FEATURES], outcome)


def build_failing_model():
    """Return an ONNX model of sqrt(a - b), which is NaN where a < b."""
    tensors = {name: helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, 1]) for name in "aby"}
    nodes = [
        helper.make_node("Sub", ["a", "b"], ["difference"]),
        helper.make_node("Sqrt", ["difference"], ["y"]),
    ]
    graph = helper.make_graph(nodes, "square_root", [tensors["a"], tensors["b"]], [tensors["y"]])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def write_archive(path, directory):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        for file in sorted(directory.rglob("*")):
            archive.write(file, file.relative_to(directory))


def compute_results(table):
    training, test = table[:200], table[200:]
    regressor = fit_model(xgboost.XGBRegressor, training, training["score"])
    binary_classifier = fit_model(xgboost.XGBClassifier, training, training["event"] == "yes")
    multiclass_classifier = fit_model(xgboost.XGBClassifier, training, training["stage"])
    common_options = {"background": training[:50]}
    values = shapward.shapley(regressor, test, by="ward", **common_options)
    binary_values = shapward.shapley(binary_classifier, test, **common_options)
    interactions = shapward.interactions(regressor, test)
    confounder_options = {"confounders": ["pressure"], "split": "holdout"}
    return {
        "shapley": values,
        "shapley_grouped": shapward.shapley(regressor, test, groups=GROUPS, **common_options),
        "shapley_clustered": shapward.shapley(regressor, test, groups=2, **common_options),
        "shapley_conditional": shapward.shapley(regressor, test, method="conditional", **common_options),
        "shapley_multi_output": shapward.shapley(multiclass_classifier, test, **common_options),
        "sage": shapward.sage(regressor, test, outcome="score", groups=2, **common_options),
        "lime": shapward.lime(regressor, test[:8], tolerance=0.1, **common_options),
        "interactions": interactions,
        "interaction_graph": shapward.interaction_graph(None, interactions),
        "patterns": shapward.patterns(test, values, "score", "held-out", units={"age": "years"}),
        "validity": shapward.validity(test, binary_values, "event", "held-out", positive=["yes"]),
        "train_continuous": shapward.train(table, "score", **confounder_options, **TRAIN_OPTIONS),
        "train_binary": shapward.train(table, "event", positive=["yes"], **TRAIN_OPTIONS),
        "study_continuous": shapward.study(
            table, "score", groups=GROUPS, **confounder_options, **STUDY_OPTIONS
        ),
        "study_binary": shapward.study(table, "event", positive=["yes"], **STUDY_OPTIONS),
    }


def generate_library_fixtures(table, output_directory, temporary_directory):
    expected = {"models": {}}
    results = compute_results(table)
    for name, result in results.items():
        result.save(temporary_directory / "results" / name)
        if name.startswith(("train", "study")):
            expected["models"][name] = {"margins": result.model.predict(table).tolist()}
    write_archive(output_directory / "results.zip", temporary_directory / "results")
    expected["interaction_tensor"] = results["interactions"].dense()[:5].tolist()

    # The file has an id column, ordered categories, value labels, a column with a declared missing
    # code, and a column in which -9999 is declared to be a real value.
    source_table = table[:30][["id", "age", "ldl", "ward"]].assign(
        balance=[-9999.0, *range(29)], sex=[1, 2] * 15
    )
    source_table["ldl"] = source_table["ldl"].fillna(-999)
    source_table["ward"] = source_table["ward"].cat.as_ordered()
    source_table.to_stata(
        temporary_directory / "source.dta",
        write_index=False,
        value_labels={"sex": {1: "female", 2: "male"}},
    )
    stored_table = shapward.read_table(
        temporary_directory / "source.dta", missing_codes={"ldl": [-999], "balance": []}
    )
    stored_table["ward"] = source_table["ward"]
    shapward.tables.write_frame(stored_table, output_directory / "stored_table.parquet")
    stored_table = shapward.read_table(output_directory / "stored_table.parquet")
    expected["stored_table"] = {
        "columns": list(stored_table),
        "rows": json.loads(stored_table.to_json(orient="values")),
        "attrs": {name: stored_table.attrs[name] for name in ("id_column", "value_labels")},
    }
    write_json(output_directory / "library.json", expected)


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"condition not met within {timeout} s")
        time.sleep(0.02)
    return value


def run_command(*arguments):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, env=ENVIRONMENT, check=True, capture_output=True, text=True).stdout


@contextmanager
def run_service(data_directory, worker_count, **variables):
    """Run `shapward serve` on a free loopback port, and yield its URL."""
    log_path = data_directory.with_suffix(".log")
    options = ["--data-dir", str(data_directory), "--port", "0", "--workers", str(worker_count)]
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [*COMMAND, "serve", *options], env=ENVIRONMENT | variables, stdout=log, stderr=log
        )
    try:
        yield wait_until(lambda: re.search(r"http://127\.0\.0\.1:\d+", log_path.read_text()))[0]
    finally:
        process.terminate()
        process.wait(60)


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()


def open_http_client(url, key):
    return httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=120)


def request_json(http_client, method, path, **options):
    response = http_client.request(method, path, **options)
    if response.is_error:
        raise RuntimeError(f"{method} {path} returned {response.status_code}: {response.text}")
    return response.json()


def populate_default_tenant(client, http_client, table, temporary_directory):
    """Create the uploads and the finished jobs. Return their ids by name, and the idempotent request."""
    training, test = table[:200], table[200:]
    join_paths = [temporary_directory / "measurements.csv", temporary_directory / "outcomes.csv"]
    test[["id", *FEATURES]].fillna({"ldl": -9999}).to_csv(join_paths[0], index=False)
    test[["score", "id"]][:1:-1].rename(columns={"id": "code"}).to_csv(join_paths[1], index=False)
    # This model stores no feature names, no category names and no missing value: all are load options.
    encoded_rows = training[FEATURES].assign(ward=training["ward"].cat.codes).fillna(-999).to_numpy()
    unnamed_model = xgboost.XGBRegressor(**TREE_PARAMETERS, missing=-999).fit(encoded_rows, training["score"])
    unnamed_model.get_booster().save_model(temporary_directory / "unnamed.json")
    records = {
        "cohort": client.upload_dataset(table),
        "test": client.upload_dataset(test),
        "background": client.upload_dataset(training[:50]),
        "joined": client.upload_dataset(
            join_paths, id_columns=["id", "code"], missing_codes={"ldl": [-9999]}
        ),
        "suspect_codes": client.upload_dataset(test.fillna({"ldl": -9999})),
        "model": client.upload_model(fit_model(xgboost.XGBRegressor, training, training["score"])),
        "model_with_options": client.upload_model(
            temporary_directory / "unnamed.json", missing=-999, categories={"ward": WARDS}, features=FEATURES
        ),
        "failing_model": client.upload_model(build_failing_model()),
    }
    ids = {name: record["id"] for name, record in records.items()}

    def run_job(name, kind, **options):
        ids[name] = client.wait(client.submit(kind, **options))["id"]

    inputs = {"model": ids["model"], "data": ids["test"], "background": ids["background"]}
    request = {"json": {"kind": "shapley", **inputs}, "headers": {"Idempotency-Key": "fixture-request-1"}}
    ids["shapley"] = client.wait(request_json(http_client, "POST", "/v1/jobs", **request))["id"]
    run_job("shapley_joined", "shapley", model=ids["model_with_options"], data=ids["joined"])
    run_job("sage", "sage", outcome="score", **inputs)
    run_job("interactions", "interactions", **inputs)
    run_job("validity", "validity", values=ids["shapley"], outcome="score", rows="held-out")
    run_job("train", "train", data=ids["cohort"], outcome="score", confounders=["pressure"], **TRAIN_OPTIONS)
    run_job("shapley_trained", "shapley", **inputs | {"model": ids["train"]})
    # The model is finite on these rows, so the submission is accepted, and NaN on the job's mixed rows.
    equal_columns = pd.DataFrame({"a": np.linspace(0, 1, 10), "b": np.linspace(0, 1, 10)})
    ids["failed"] = client.submit("shapley", model=ids["failing_model"], data=equal_columns)["id"]
    wait_until(lambda: client.get(ids["failed"])["status"] == "failed", timeout=30)
    return ids, request


def populate_second_tenant(url, key, table, receiver_host):
    """This tenant owns the webhook and has no unfinished job, so serving the fixture sends no message."""
    with shapward.Client(url, key) as client, open_http_client(url, key) as http_client:
        request_json(http_client, "POST", "/v1/webhooks", json={"url": f"http://{receiver_host}/events"})
        model = fit_model(xgboost.XGBClassifier, table, table["stage"])
        client.wait(client.submit("shapley", model=model, data=table[:20]))
        wait_until(lambda: request_json(http_client, "GET", "/v1/webhooks")["items"][0]["last_outcome"])


def record_tenant(url, key):
    """Return the tenant's HTTP responses by path, and the SHA-256 digests of its result files by path."""
    responses, digests = {}, {}
    with open_http_client(url, key) as http_client:
        for resource in ("datasets", "models", "jobs", "keys", "webhooks"):
            responses[f"/v1/{resource}"] = request_json(http_client, "GET", f"/v1/{resource}")
        for job in responses["/v1/jobs"]["items"]:
            if job["status"] == "successful":
                path = f"/v1/jobs/{job['id']}"
                responses[f"{path}/result"] = result = request_json(http_client, "GET", f"{path}/result")
                for name in (Path(name).name for name in result["files"]):
                    if name.endswith((".parquet", ".json", ".npz")):
                        content = http_client.get(f"{path}/files/{name}").raise_for_status().content
                        digests[f"{path}/files/{name}"] = hashlib.sha256(content).hexdigest()
        audit = request_json(http_client, "GET", "/v1/audit", params={"limit": 200})["items"]
    return {"key": key, "responses": responses, "digests": digests, "audit": audit}


def replace_host_name(database_path):
    with closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        connection.execute(
            "UPDATE steps SET worker = replace(worker, ?, '@localhost')", [f"@{socket.gethostname()}"]
        )
        connection.execute("VACUUM")


def generate_service_fixtures(table, output_directory, temporary_directory):
    data_directory = temporary_directory / "data"
    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        receiver_host = f"127.0.0.1:{receiver.server_port}"
        with run_service(data_directory, 1, SHAPWARD_WEBHOOK_HOSTS=receiver_host) as url:
            key = (data_directory / "api-key").read_text().strip()
            options = ["--data-dir", data_directory, "--tenant", "cardiology", "--scope", "admin"]
            second_key = run_command("keys", "create", *options).strip()
            populate_second_tenant(url, second_key, table, receiver_host)
            with shapward.Client(url, key) as client, open_http_client(url, key) as http_client:
                ids, request = populate_default_tenant(client, http_client, table, temporary_directory)
                read_key = request_json(
                    http_client, "POST", "/v1/keys", json={"scope": "read", "name": "Dashboard"}
                )
                revoked_key = request_json(
                    http_client, "POST", "/v1/keys", json={"scope": "write", "name": "Old"}
                )
                http_client.delete(f"/v1/keys/{revoked_key['id']}").raise_for_status()
                study_options = STUDY_OPTIONS | {"refits": False}
                job = client.submit("study", data=ids["cohort"], outcome="score", **study_options)
                ids["partial"] = job["id"]
                wait_until(lambda: client.get(job)["progress"] > 0.3)
        receiver.shutdown()

    # Without workers, new jobs stay queued and the partial job does not advance.
    with run_service(data_directory, 0) as url, shapward.Client(url, key) as client:
        if (status := client.get(ids["partial"])["status"]) != "running":
            raise RuntimeError(f"the partial job has status {status!r}, expected 'running'")
        inputs = {"model": ids["model_with_options"], "data": ids["joined"], "background": ids["background"]}
        ids["dismissed"] = client.cancel(client.submit("lime", **inputs))["id"]
        ids["queued"] = client.submit("shapley", groups=GROUPS, **inputs)["id"]
        tenants = {"default": record_tenant(url, key), "cardiology": record_tenant(url, second_key)}
    replace_host_name(data_directory / "shapward.db")
    run_command("backup", temporary_directory / "backup.zip", "--data-dir", data_directory)
    shutil.copyfile(temporary_directory / "backup.zip", output_directory / "backup.zip")
    write_archive(output_directory / "data_directory.zip", data_directory)

    # The archives are written. Run the unfinished jobs to record their expected outputs.
    with run_service(data_directory, 1) as url, shapward.Client(url, key) as client:
        queued_result, partial_result = (
            client.result(client.wait(ids[name])) for name in ("queued", "partial")
        )
    expected = {
        "ids": ids,
        "read_key": read_key["key"],
        "revoked_key": revoked_key["key"],
        "idempotent_request": request,
        "tenants": tenants,
        "queued_values": queued_result.values.to_dict("list"),
        "partial_values": partial_result.marginal.values.to_dict("list"),
    }
    write_json(output_directory / "service.json", expected)


def main():
    output_directory = Path(sys.argv[1])
    output_directory.mkdir(parents=True)
    table = simulate_table()
    table.to_parquet(output_directory / "cohort.parquet")
    with tempfile.TemporaryDirectory() as temporary_directory:
        generate_library_fixtures(table, output_directory, Path(temporary_directory))
        generate_service_fixtures(table, output_directory, Path(temporary_directory))


if __name__ == "__main__":
    main()
