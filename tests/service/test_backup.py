"""Backup of a running service, and restore across the SQLite and server stacks."""

import json
import os
import stat
import subprocess
import sys
import zipfile

import pytest
from sqlalchemy import select

import shapward
from shapward_jobs.backend import Backend
from shapward_jobs.backup.create import create_backup
from shapward_jobs.backup.restore import restore_backup
from shapward_jobs.database import schema
from shapward_jobs.settings import Settings
from shapward_jobs.storage.encryption import get_data_key_path
from shapward_jobs.tenants.repository import TenantRepository
from tests.service.conftest import MULTI_SHARD_OPTIONS, STACKS, assert_results_equal, upload_inputs
from tests.support.service import Service, build_environment, run_command, wait_until


def download_result_files(client, job, directory):
    client.download(job, directory, report=False)
    return {backup_path.name: backup_path.read_bytes() for backup_path in directory.iterdir()}


@pytest.mark.parametrize(("source_stack", "target_stack"), [STACKS, STACKS[::-1]])
def test_backup_restores_to_working_service(
    source_stack, target_stack, stack_factory, tmp_path_factory, sample_inputs, expected_sage_result
):
    directory = tmp_path_factory.mktemp("backup")
    backup_path = directory / "backup.zip"
    with Service(directory, "gateway", **(urls := stack_factory(source_stack))) as source_service:
        client, read_key = source_service.client, source_service.create_api_key("read", "default")
        inputs = upload_inputs(client, sample_inputs)
        with Service(directory, "worker", workers=1, **urls) as workers:
            finished_job = client.wait(client.submit("shapley", **inputs))
            unfinished_job_id = client.submit("sage", **inputs, **MULTI_SHARD_OPTIONS)["id"]
            wait_until(lambda: source_service.list_stored_files(unfinished_job_id))
            workers.stop_process()
        assert client.get(unfinished_job_id)["status"] == "running"
        expected_files = download_result_files(client, finished_job, directory / "old")
        original_audit_rows = source_service.database.fetch_rows(select(schema.audit).order_by("id"))

        backup_process = run_command("backup", backup_path, **source_service.settings)
        assert "2 uploads, 2 jobs, 2 keys" in backup_process.stdout, backup_process.stderr
        assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
        assert "not empty" in run_command("restore", backup_path, **source_service.settings).stderr
        assert download_result_files(client, finished_job, directory / "still") == expected_files

    restored_service = Service(
        tmp_path_factory.mktemp("restored"), "serve", workers=1, **stack_factory(target_stack)
    )
    assert run_command("restore", backup_path, **restored_service.settings).returncode == 0
    with restored_service, shapward.Client(restored_service.url, source_service.key) as client:
        assert client.get(finished_job) == finished_job
        assert download_result_files(client, finished_job, directory / "new") == expected_files
        assert (
            restored_service.create_http_client(read_key).get(f"/v1/datasets/{inputs['data']}").status_code
            == 200
        )
        client.wait(unfinished_job_id)
        assert_results_equal(client.result(unfinished_job_id), expected_sage_result)
        assert_results_equal(client.shapley(**inputs), client.result(finished_job))
        restored_audit_rows = restored_service.database.fetch_rows(select(schema.audit).order_by("id"))
    assert restored_audit_rows[: len(original_audit_rows)] == original_audit_rows
    assert {"backup", "restore", "submit_job"} <= {
        entry.action for entry in restored_audit_rows[len(original_audit_rows) :]
    }


@pytest.fixture
def backend_factory(tmp_path_factory, monkeypatch):
    monkeypatch.setattr("os.umask", lambda _: None)
    monkeypatch.setattr("shapward_jobs.backup.restore.set_up_temp_directory", lambda _: None)
    return lambda **urls: Backend(Settings(data_dir=tmp_path_factory.mktemp("data"), **urls))


def add_dataset(backend, content):
    backend.initialize_storage()
    (table_path := backend.settings.data_dir / "table").write_bytes(content)
    return TenantRepository(backend, "a").add_upload("dataset", table_path, {}, {"content": content.decode()})


@pytest.mark.parametrize("stack", STACKS)
def test_backup_is_consistent_under_concurrent_changes(
    stack, stack_factory, backend_factory, tmp_path, monkeypatch
):
    source_backend = backend_factory(**stack_factory(stack))
    current_uploads, original_list_paths = (
        [add_dataset(source_backend, b"first"), add_dataset(source_backend, b"second")],
        source_backend.store.list_paths,
    )
    change_indexes = iter(range(4))

    def replace_upload_and_list_paths(path):
        if path == current_uploads[0].path and (change_index := next(change_indexes, None)) is not None:
            TenantRepository(source_backend, "a").delete_resource(
                "dataset", current_uploads.pop(0).id, cascade=False
            )
            current_uploads.insert(0, add_dataset(source_backend, b"later %d" % change_index))
        return original_list_paths(path)

    monkeypatch.setattr(source_backend.store, "list_paths", replace_upload_and_list_paths)
    create_backup(source_backend, tmp_path / "backup.zip")
    assert restore_backup(target_backend := backend_factory(), tmp_path / "backup.zip")["uploads"] == 2
    assert TenantRepository(target_backend, "a").list_resources("dataset", 9, None) == current_uploads
    assert [target_backend.store.read_bytes(upload_record.path) for upload_record in current_uploads] == [
        b"later 3",
        b"second",
    ]
    assert target_backend.store.list_paths("") == original_list_paths("")


def test_backup_and_restore_reject_existing_targets_and_missing_files(backend_factory, tmp_path):
    source_backend, backup_path = backend_factory(), tmp_path / "backup.zip"
    with pytest.raises(shapward.OptionError, match="not initialized"):
        create_backup(source_backend, backup_path)
    upload_record = add_dataset(source_backend, b"kept")
    create_backup(source_backend, backup_path)
    with pytest.raises(shapward.OptionError, match="exists"):
        create_backup(source_backend, backup_path)
    with pytest.raises(shapward.ServiceError, match="file store is not empty"):
        restore_backup(
            backend_factory(store_url=str(source_backend.settings.data_dir / "files")), backup_path
        )
    assert source_backend.store.read_bytes(upload_record.path) == b"kept"
    source_backend.store.remove_path(upload_record.path)
    with pytest.raises(shapward.ServiceError, match=f"missing files of {upload_record.id}"):
        create_backup(source_backend, tmp_path / "second.zip")
    assert list(tmp_path.iterdir()) == [backup_path]


def test_terminated_backup_leaves_no_partial_file(backend_factory, tmp_path):
    data_key_path = get_data_key_path(add_dataset(source_backend := backend_factory(), b"kept").id)
    source_backend.store.remove_path(data_key_path)
    os.mkfifo(fifo_path := source_backend.settings.data_dir / "files" / data_key_path)
    command = [sys.executable, "-m", "shapward_cli", "backup", tmp_path / "backup.zip"]
    environment_variables = build_environment({"data_dir": source_backend.settings.data_dir})
    # After opening the FIFO, the backup process blocks on reading it.
    with subprocess.Popen(command, env=environment_variables) as backup_process, fifo_path.open("wb"):
        assert len(list(tmp_path.iterdir())) == 1
        backup_process.terminate()
        assert backup_process.wait(60) != 0
    assert list(tmp_path.iterdir()) == []


def rewrite_manifest(source_path, **manifest_overrides):
    with (
        zipfile.ZipFile(source_path) as source_archive,
        zipfile.ZipFile(target_path := source_path.with_name("changed"), "w") as target_archive,
    ):
        for name in set(source_archive.namelist()) - {"manifest.json"}:
            target_archive.writestr(name, source_archive.read(name))
        target_archive.writestr("files/../outside", b"")
        target_archive.writestr(
            "manifest.json", json.dumps(json.loads(source_archive.read("manifest.json")) | manifest_overrides)
        )
    return target_path.read_bytes()


@pytest.mark.parametrize(
    ("corrupt_backup", "expected_message"),
    [
        (lambda backup_path: backup_path.read_bytes()[:-99], "corrupt"),
        (lambda backup_path: backup_path.read_bytes().replace(b"some cells", b"some bells"), "corrupt"),
        (lambda backup_path: backup_path.read_bytes().replace(b'"tenant": "a"', b'"tenant": "b"'), "corrupt"),
        (lambda backup_path: rewrite_manifest(backup_path, files=["../outside"]), "corrupt"),
        (lambda backup_path: rewrite_manifest(backup_path, format=2), "incompatible format"),
        (lambda backup_path: rewrite_manifest(backup_path, revision="future"), "incompatible format"),
    ],
)
def test_restore_succeeds_after_rejecting_corrupt_backup(
    corrupt_backup, expected_message, backend_factory, tmp_path
):
    source_backend, target_backend, valid_path, corrupt_path = (
        backend_factory(),
        backend_factory(),
        tmp_path / "good",
        tmp_path / "bad",
    )
    upload_record = add_dataset(source_backend, b"some cells")
    create_backup(source_backend, valid_path)
    corrupt_path.write_bytes(corrupt_backup(valid_path))
    with pytest.raises(shapward.ShapwardError, match=expected_message):
        restore_backup(target_backend, corrupt_path)
    restore_backup(target_backend, valid_path)
    assert target_backend.store.read_bytes(upload_record.path) == b"some cells"
