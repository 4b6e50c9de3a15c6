"""Tests of `train` and `study` as service jobs and CLI commands."""

import json
import signal
import subprocess
import sys

import pytest
from sqlalchemy import select

import shapward
from shapward_jobs.database.schema import steps
from tests.methods.study.cohorts import FAST_OPTIONS, make_cohort_table
from tests.support.service import Service, wait_until

STUDY_OPTIONS = {
    "outcome": "stay",
    "split": "holdout",
    "confounders": ["habit"],
    "background_rows": 50,
    **FAST_OPTIONS,
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("study"), "serve", "--workers", "2", lease_seconds=8) as service:
        yield service


def test_study_resumes_after_sigkill_and_matches_library_result(service):
    job_id = service.client.submit("study", data=make_cohort_table(), **STUDY_OPTIONS)["id"]
    completed_shards_query = select(steps.c.number, steps.c.attempt).where(
        steps.c.job_id == job_id, steps.c.state == "done"
    )
    wait_until(lambda: len(service.database.fetch_rows(completed_shards_query)) > 15)
    service.stop_process(signal.SIGKILL)
    shards_before_kill, progress_values = set(service.database.fetch_rows(completed_shards_query)), []
    assert shards_before_kill, "no completed shard rows remain: the job finished before SIGKILL"
    service.start_process()

    def record_progress(progress):
        progress_values.append(progress)
        completed_shards = set(service.database.fetch_rows(completed_shards_query))
        assert not completed_shards or shards_before_kill <= completed_shards

    service.client.wait(job_id, progress=record_progress, timeout=400)
    assert progress_values == sorted(progress_values)
    assert progress_values[0] > 0
    result, expected = service.client.result(job_id), shapward.study(make_cohort_table(), **STUDY_OPTIONS)
    assert result.training.model_file == expected.training.model_file
    assert result.summary() == expected.summary()
    assert result.rankings.equals(expected.rankings)


def test_train_job_id_is_accepted_as_model(service):
    client, table = service.client, make_cohort_table()
    dataset_id = client.upload_dataset(table)["id"]
    job_id = client.submit(
        "train", data=dataset_id, outcome="stay", confounders=["habit"], folds=3, **FAST_OPTIONS
    )["id"]
    client.wait(job_id)
    train_result = client.result(job_id)
    shapley_result = client.shapley(job_id, dataset_id)
    assert shapley_result.values.equals(shapward.shapley(train_result, table).values)
    assert shapley_result.values.equals(client.shapley(train_result, dataset_id).values)
    assert set(client.validity(dataset_id, shapley_result, "stay", rows="held-out").evidence) == {"model"}

    with service.create_http_client() as http_client:
        assert http_client.get(f"/v1/jobs/{job_id}/files/model.json").content == train_result.model_file
        rerun_job = http_client.post(
            "/v1/jobs", json={"kind": "train", "data": dataset_id, "record": train_result.record}
        ).json()
        client.wait(rerun_job["id"])
        assert client.result(rerun_job["id"]).model_file == train_result.model_file
    shapley_job_id = client.submit("shapley", model=job_id, data=dataset_id)["id"]
    client.wait(shapley_job_id)
    with pytest.raises(shapward.ModelError, match="contains no model"):
        client.submit("shapley", model=shapley_job_id, data=dataset_id)


def test_train_and_study_commands_read_files(tmp_path):
    def run_command(*arguments):
        command_line = [
            sys.executable,
            "-m",
            "shapward_cli",
            *arguments,
            "--data",
            "ward.csv",
            "--outcome",
            "stay",
        ]
        return subprocess.check_output(command_line, cwd=tmp_path, text=True)

    make_cohort_table().to_csv(tmp_path / "ward.csv", index=False)
    stdout = run_command(
        "train", "--split", "holdout", "--max-depth", "2,3", "--features", "age,pulse,weight"
    )
    assert "rmse" in stdout
    summary = json.loads((tmp_path / "train-results" / "result.json").read_text())
    assert summary["features"] == ["age", "weight", "pulse"]
    run_command("study", "--model", "train-results")
    assert shapward.load_result(tmp_path / "study-results").performance == pytest.approx(
        summary["performance"]
    )
