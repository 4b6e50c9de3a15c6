"""Erasure and retention remove the data from the store, database, logs and temporary files."""

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from sqlalchemy import select

import shapward
from shapward_jobs.database.schema import audit, metadata
from tests.service.conftest import STACKS, upload_inputs
from tests.support.http import NON_TERMINATING_SAGE_OPTIONS, assert_problem_response
from tests.support.service import Service, wait_until


def find_files_containing(marker, *directories):
    matching_paths = []
    for path in (
        Path(parent_directory, name)
        for directory in directories
        for parent_directory, _, names in os.walk(directory)
        for name in names
    ):
        with suppress(FileNotFoundError):
            if marker in path.name or (path.is_file() and marker.encode() in path.read_bytes()):
                matching_paths.append(path)
    return matching_paths


def send_marker_through_endpoints(service, http, sample_inputs, marker):
    """Send `marker` in row ids, a category, a column name, a file name, an option and invalid requests.

    Return the dataset id and the ids of the jobs that use the dataset.
    """
    client, table = service.client, sample_inputs.table.copy()
    table["patient_id"] = marker + table.patient_id
    table[f"ward {marker}"] = np.where(table.age > 0, marker, "other")
    headers = {"Idempotency-Key": marker, "X-Request-ID": marker}
    files = {"file": (f"{marker}.csv", table.to_csv(index=False))}
    dataset_id = http.post("/v1/datasets", files=files, headers=headers).json()["id"]
    model_id = client.upload_model(sample_inputs.model_file)["id"]

    train_job_id = client.wait(client.submit("train", data=dataset_id, outcome="stay"))["id"]
    shapley_job_id = client.wait(client.submit("shapley", model=train_job_id, data=dataset_id))["id"]
    patterns_job_id = client.wait(client.submit("patterns", values=shapley_job_id))["id"]
    assert marker in http.get(f"/v1/jobs/{shapley_job_id}/files/values.csv").text
    assert (
        marker
        in http.get(f"/v1/jobs/{shapley_job_id}/files/report.html", params={"row": f"{marker}P007"}).text
    )
    assert http.get(f"/v1/jobs/{shapley_job_id}/files/report.pdf").is_success
    row = table.drop(columns=["patient_id", "stay"]).iloc[0].to_dict()
    assert (
        marker
        in http.post(
            "/v1/explanations", json={"model": train_job_id, "background": dataset_id, "rows": [row]}
        ).text
    )
    invalid_body = {"kind": "sage", "model": model_id, "data": dataset_id, "outcome": f"ward {marker}"}
    assert marker in assert_problem_response(http.post("/v1/jobs", json=invalid_body), 422)
    assert_problem_response(http.get(f"/v1/datasets/{marker}", params={"patient": marker}), 404)
    running_job_id = client.submit(
        "sage",
        model=model_id,
        data=dataset_id,
        groups={marker: ["age", "urea"]},
        **NON_TERMINATING_SAGE_OPTIONS,
    )["id"]
    wait_until(lambda: service.list_stored_files(running_job_id))
    return dataset_id, [train_job_id, shapley_job_id, patterns_job_id, running_job_id]


def test_erasure_removes_marker_from_all_storage(service, sample_inputs):
    marker = "Q" + secrets.token_hex(8)
    directories = [service.log_path.parent]  # Contains the data directory, temporary files and the log.
    if hasattr(service, "workers"):
        directories += [service.workers.log_path.parent, service.postgres.directory, service.redis.directory]
    with service.create_http_client() as http:
        dataset_id, job_ids = send_marker_through_endpoints(service, http, sample_inputs, marker)
        assert [path for path, content in service.read_stored_files().items() if marker.encode() in content]
        assert http.delete(f"/v1/datasets/{dataset_id}", params={"cascade": True}).status_code == 204

    def find_remaining_paths():
        stored_contents = service.read_stored_files()
        # Parquet and PDF files are compressed, so also match their paths by resource id.
        paths_with_id = [
            path
            for path in stored_contents
            if any(resource_id in path for resource_id in (dataset_id, *job_ids))
        ]
        return (
            paths_with_id
            + [path for path in stored_contents if marker.encode() in stored_contents[path]]
            + find_files_containing(marker, *directories)
        )

    # The running worker detects the deletion asynchronously.
    wait_until(lambda: not find_remaining_paths(), 30)
    for table in metadata.sorted_tables:
        rows = str(service.database.fetch_rows(select(table)))
        assert marker not in rows
        assert (dataset_id in rows) == (table is audit)


@pytest.mark.parametrize("stack", STACKS)
def test_retention_erases_expired_resources_except_inputs_of_unfinished_jobs(
    tmp_path, stack_factory, stack, sample_inputs
):
    with Service(tmp_path, "gateway", **stack_factory(stack)) as service:
        unused_inputs, job_inputs = (
            upload_inputs(service.client, sample_inputs),
            upload_inputs(service.client, sample_inputs),
        )
        job_id = service.client.submit("shapley", **job_inputs)["id"]
        service.stop_process()
        service.settings["retention_days"] = 0.5 / 86400
        service.start_process()
        wait_until(lambda: not service.list_stored_files(*unused_inputs.values()))
        with pytest.raises(shapward.ServiceError, match="There is no"):
            service.client.get(unused_inputs["data"])
        assert all(service.client.get(resource_id) for resource_id in (job_id, *job_inputs.values()))

        service.client.cancel(job_id)
        wait_until(lambda: list(service.read_stored_files()) == ["format"])
        erasure_rows = service.database.fetch_rows(
            select(audit.c.targets).where(audit.c.actor == "retention")
        )
        assert {row.targets for row in erasure_rows} == {
            job_id,
            *unused_inputs.values(),
            *job_inputs.values(),
        }


def test_request_concurrent_with_erasure_succeeds_or_returns_404(service, sample_inputs):
    client = service.client
    with service.create_http_client() as http, ThreadPoolExecutor(4) as pool:

        def repeat_until_error(send_request):
            while (response := send_request()).is_success:
                pass
            return response

        for _ in range(5):
            ids = upload_inputs(client, sample_inputs)
            job_url = client.wait(client.submit("shapley", **ids))["links"]["self"]
            request_functions = [
                partial(http.get, f"{job_url}/result"),
                partial(http.get, f"{job_url}/files/result.json"),
                partial(http.get, job_url),
                partial(http.post, "/v1/jobs", json={"kind": "shapley", **ids}),
            ]
            final_responses = pool.map(repeat_until_error, request_functions)
            client.get(ids["data"])
            client.delete(ids["data"], cascade=True)
            assert all(
                "There is no" in assert_problem_response(response, 404) for response in final_responses
            )
            assert ids["data"] not in str(list(client.list("jobs")))


def test_failed_file_removal_does_not_block_other_erasures(tmp_path, sample_inputs):
    with Service(tmp_path, "gateway") as service, service.create_http_client() as http:
        unremovable_id, removable_id = (
            service.client.upload_dataset(sample_inputs.csv)["id"] for _ in range(2)
        )
        # Recursive directory removal fails on a symbolic link, even for the superuser.
        directory = service.data_dir / "files" / "datasets" / unremovable_id
        directory.symlink_to(directory.rename(tmp_path / "moved"))
        assert_problem_response(http.delete(f"/v1/datasets/{unremovable_id}"), 500)
        assert http.delete(f"/v1/datasets/{removable_id}").status_code == 204
        assert not [path for path in service.store.list_paths("") if removable_id in path]
