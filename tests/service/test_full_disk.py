"""Disk-full behaviour of the service on a size-limited tmpfs."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import pytest
from sqlalchemy import text

import shapward
from tests.conftest import require_dependency
from tests.service.conftest import MULTI_SHARD_OPTIONS, assert_results_equal, upload_inputs
from tests.support.servers import PostgresServer
from tests.support.service import Service, run_command, wait_until

DISK_MB = 40


@contextmanager
def mount_tmpfs(directory):
    mount_process = subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MB}m", "tmpfs", directory])
    require_dependency(mount_process.returncode == 0, "requires permission to mount a tmpfs")
    try:
        yield directory
    finally:
        subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.fixture(scope="module")
def small_disk(tmp_path_factory):
    with mount_tmpfs(tmp_path_factory.mktemp("disk")) as directory:
        yield directory


@pytest.fixture(scope="module")
def small_disk_service(small_disk, tmp_path_factory, sample_inputs):
    """Run a service on `small_disk` with one stored result, and verify at teardown that it is intact."""
    service = Service(tmp_path_factory.mktemp("cramped"), "serve", workers=1, data_dir=small_disk / "data")
    with service:
        service.inputs = upload_inputs(service.client, sample_inputs)
        initial_job = service.client.submit("shapley", **service.inputs)
        service.expected_result = service.client.result(service.client.wait(initial_job))
        yield service
        assert_results_equal(service.client.result(initial_job), service.expected_result)
        assert service.database.fetch_rows(text("PRAGMA integrity_check")) == [("ok",)]


@contextmanager
def fill_disk(mount_point, free_mb=0):
    with (filler_path := mount_point / "filler").open("wb", buffering=0) as file:
        with suppress(OSError):
            while True:
                file.write(bytes(1 << 16))
        file.truncate(file.tell() - (free_mb << 20))
    try:
        yield
    finally:
        filler_path.unlink()


def generate_random_table(size_mb):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(size_mb << 14, 8))).add_prefix("x")


def assert_service_computes_result(service):
    assert_results_equal(service.client.shapley(**service.inputs), service.expected_result)


@pytest.mark.parametrize("free_mb", [0, 3, 6])
def test_rejects_upload_exceeding_free_space_and_stores_no_files(small_disk_service, small_disk, free_mb):
    """The upload is copied several times, and `free_mb` determines which copy fails."""
    initial_state = small_disk_service.store.list_paths(""), list(small_disk_service.client.list("datasets"))
    with fill_disk(small_disk, free_mb), pytest.raises(shapward.ServiceError, match="disk is full"):
        small_disk_service.client.upload_dataset(generate_random_table(4))
    assert (
        small_disk_service.store.list_paths(""),
        list(small_disk_service.client.list("datasets")),
    ) == initial_state
    small_disk_service.client.delete(small_disk_service.client.upload_dataset(generate_random_table(4)))


def test_store_reserves_space_for_database(small_disk_service, small_disk):
    with fill_disk(small_disk, 4):
        with pytest.raises(OSError, match="disk is full"):
            small_disk_service.store.write_bytes("loose/large", bytes(3 << 20))
        small_disk_service.store.write_bytes("loose/small", bytes(1 << 20))
    assert small_disk_service.store.list_paths("loose") == ["loose/small"]


def test_job_fails_with_disk_full_error_when_output_exceeds_free_space(
    small_disk_service, small_disk, sample_inputs
):
    large_dataset = small_disk_service.client.upload_dataset(
        generate_random_table(4).set_axis([*sample_inputs.features, "a", "b"], axis=1)
    )
    with fill_disk(small_disk, 4):
        job = small_disk_service.client.submit(
            "shapley", **small_disk_service.inputs | {"data": large_dataset["id"]}
        )
        with pytest.raises(shapward.ServiceError, match="the disk was full"):
            small_disk_service.client.wait(job)
        wait_until(lambda: not small_disk_service.list_stored_files(job["id"]))
        small_disk_service.client.delete(large_dataset, cascade=True)
        assert_service_computes_result(small_disk_service)


def test_full_sqlite_database_rejects_writes_and_preserves_jobs(
    small_disk_service, small_disk, expected_sage_result, tmp_path
):
    job = small_disk_service.client.submit("sage", **small_disk_service.inputs, **MULTI_SHARD_OPTIONS)["id"]
    wait_until(lambda: small_disk_service.list_stored_files(job))
    # Truncate the write-ahead log, so that SQLite has no preallocated space to write to.
    wait_until(
        lambda: small_disk_service.database.fetch_rows(text("PRAGMA wal_checkpoint(TRUNCATE)"))[0][0] == 0
    )
    with fill_disk(small_disk), small_disk_service.create_http_client() as http:
        wait_until(
            lambda: "disk is full" in run_command("keys", "create", **small_disk_service.settings).stderr
        )
        response = http.post("/v1/jobs", json={"kind": "shapley", **small_disk_service.inputs})
        assert (response.status_code, "disk is full" in response.json()["detail"]) == (507, True)
        assert http.get(f"/v1/jobs/{job}").json()["status"] == "running"
        assert run_command("backup", tmp_path / "backup.zip", **small_disk_service.settings).returncode == 0
    assert_results_equal(
        small_disk_service.client.result(small_disk_service.client.wait(job)), expected_sage_result
    )
    assert_service_computes_result(small_disk_service)


def test_full_postgresql_tablespace_rejects_new_jobs_and_preserves_existing_jobs(
    sample_inputs, expected_sage_result, tmp_path
):
    with PostgresServer() as server:
        (mount_point := server.directory / "small").mkdir()
        with mount_tmpfs(mount_point):
            shutil.chown(mount_point, server.user)
            server.execute_sql(f"CREATE TABLESPACE small LOCATION '{mount_point}'")
            with Service(
                tmp_path, "serve", workers=1, database_url=server.create_url("TABLESPACE small")
            ) as service:
                client, inputs = service.client, upload_inputs(service.client, sample_inputs)
                job = client.submit("sage", **inputs, **MULTI_SHARD_OPTIONS)
                with fill_disk(mount_point), service.create_http_client() as http:
                    body = {"kind": "shapley", **inputs}
                    wait_until(lambda: http.post("/v1/jobs", json=body).status_code == 507)
                    assert len(service.store.list_paths("seals")) == len(inputs) + len(
                        list(client.list("jobs"))
                    )
                assert_results_equal(client.result(client.wait(job)), expected_sage_result)
                assert "failed attempt" not in service.log_path.read_text()
