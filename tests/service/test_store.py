"""Common behaviour of the local and S3 stores, and the classification of store errors."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from shapward.errors import OptionError
from shapward_jobs.settings import Settings
from shapward_jobs.storage import s3 as s3_storage
from shapward_jobs.storage.base import StoreError
from shapward_jobs.storage.factory import open_store


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    url = request.getfixturevalue("s3").create_url() if request.param == "bucket" else None
    store = open_store(Settings(data_dir=tmp_path, store_url=url))
    store.initialize_store()
    return store


def test_directory_round_trips_and_removal_preserves_paths_with_same_prefix(store, tmp_path):
    files = {"empty": b"", "values [1] *?.csv": b"1,2", "größe #%2F+.txt": b"x"}
    (source_directory := tmp_path / "result").mkdir()
    for name, content in files.items():
        (source_directory / name).write_bytes(content)
    store.put_path(source_directory, "jobs/a/result-1-1")
    store.write_bytes("jobs/a/result-1-10/kept", b"kept")
    with store.get_local_path("jobs/a/result-1-1") as directory:
        assert {file.name: file.read_bytes() for file in directory.iterdir()} == files
    with store.get_local_path("jobs/a/result-1-10/kept") as file:
        assert (file.name, file.read_bytes()) == ("kept", b"kept")
    assert {name: store.read_bytes(f"jobs/a/result-1-1/{name}") for name in files} == files

    for _ in range(2):
        store.remove_path("jobs/a/result-1-1")
    assert store.list_paths("") == ["format", "jobs/a/result-1-10/kept"]
    with pytest.raises(FileNotFoundError):
        store.open_file("jobs/a/result-1-1/empty")


def test_large_file_supports_random_access(store):
    content = random.Random(0).randbytes(2 * s3_storage.BLOCK_BYTES + 5)
    store.write_bytes("large", content)
    with store.open_file("large") as file:
        assert file.seek(0, 2) == len(content)
        for offset in (len(content) - 3, s3_storage.BLOCK_BYTES - 10, 0):
            file.seek(offset)
            assert file.read(100) == content[offset : offset + 100]
    assert store.read_bytes("large") == content
    with store.get_local_path("large") as file:
        assert file.read_bytes() == content


def test_concurrent_create_calls_produce_one_bucket(s3):
    url = s3.create_url().replace("@shapward/", "@brand-new/")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: s3_storage.S3Store(url).initialize_store(), range(6)))
    assert s3_storage.S3Store(url).list_paths("") == ["format"]


def test_remove_aborts_incomplete_multipart_upload(s3):
    store = s3_storage.S3Store(s3.create_url())
    store.initialize_store()
    call_s3 = partial(store._filesystem.call_s3, Bucket="shapward")
    for path in ("jobs/a/table", "jobs/ab/table"):
        multipart_upload = call_s3("create_multipart_upload", Key=store._get_object_key(path))
        call_s3(
            "upload_part",
            Key=multipart_upload["Key"],
            UploadId=multipart_upload["UploadId"],
            PartNumber=1,
            Body=b"Jane Roe",
        )
    store.remove_path("jobs/a")
    remaining_uploads = call_s3("list_multipart_uploads", Prefix=store._get_object_key(""))["Uploads"]
    assert [upload["Key"] for upload in remaining_uploads] == [store._get_object_key("jobs/ab/table")]


def test_accepts_credentials_restricted_to_one_bucket(s3):
    store = s3_storage.S3Store(s3.create_url().replace("//test:", "//modest:"))
    store.initialize_store()
    store.write_bytes("a/b", b"x")
    store.remove_path("a")
    assert store.list_paths("") == ["format"]


def test_unmounted_directory_raises_store_error(tmp_path):
    store = open_store(Settings(store_url=str(mount_point := tmp_path / "share")))
    store.initialize_store()
    store.write_bytes("kept", b"x")
    mount_point.rename(tmp_path / "away")
    mount_point.mkdir()
    for operation in (store.read_bytes, store.remove_path, lambda path: store.write_bytes(path, b"x")):
        with pytest.raises(StoreError, match="not mounted"):
            operation("kept")
    assert list(mount_point.iterdir()) == []


def test_wrong_secret_raises_store_error_with_error_code(s3):
    store = s3_storage.S3Store(s3.create_url(secret="mistaken"))
    for operation in (
        store.read_bytes,
        store.list_paths,
        store.remove_path,
        lambda path: store.write_bytes(path, b"x"),
    ):
        with pytest.raises(StoreError, match=r"not available \(SignatureDoesNotMatch\)"):
            operation("anything")


@pytest.mark.parametrize(
    "url",
    [
        *("s3://", "s3://b?acl=public", "s3://host:9000/b", "ftp://x", "a/b"),
        *("s3://key:secret@b?endpoint=", "s3://key:secret@b?endpoint=host:9000", "s3://key:@b", "s3://:@b"),
    ],
)
def test_rejects_malformed_url_without_exposing_secret(url):
    with pytest.raises(OptionError, match="store_url must") as error_info:
        open_store(Settings(store_url=url))
    assert "secret" not in str(error_info.value)
