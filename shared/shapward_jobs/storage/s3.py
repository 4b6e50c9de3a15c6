"""A file store in an S3 bucket. Each operation minimizes its number of requests."""

import errno
import io
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import parse_qsl, unquote, urlsplit

from aiohttp import ClientError as TransportError
from botocore.exceptions import BotoCoreError, ClientError
from s3fs import S3FileSystem

from shapward.errors import OptionError
from shapward_jobs.storage.base import DISK_FULL_ERRNOS, Store, StoreError

BLOCK_BYTES = 8 << 20
_DELETE_BATCH_SIZE = 1000
_URL_FORMAT = (
    "s3://[KEY:SECRET@]BUCKET[/PREFIX][?endpoint=URL&region=NAME], with KEY and SECRET percent-encoded"
)


class S3Store(Store):
    def __init__(self, url: str) -> None:
        parsed_url = urlsplit(url)
        options = dict(parse_qsl(parsed_url.query, keep_blank_values=True))
        if not parsed_url.hostname or parsed_url.port or options.keys() - {"endpoint", "region"}:
            raise OptionError(f"store_url must have the form {_URL_FORMAT}.")
        # An empty value from an unset variable must not fall back to AWS or to the default credentials.
        if not re.match(r"https?://[^/]", options.get("endpoint", "https://default")):
            raise OptionError("store_url must have an endpoint that begins with https:// or http://.")
        if "@" in parsed_url.netloc and not (parsed_url.username and parsed_url.password):
            raise OptionError("store_url must have both KEY and SECRET, or neither.")
        self._region = options.get("region") or None
        self._bucket_name = parsed_url.hostname
        self._root = f"{self._bucket_name}{parsed_url.path}".rstrip("/")
        self._filesystem = S3FileSystem(
            key=parsed_url.username and unquote(parsed_url.username),
            secret=parsed_url.password and unquote(parsed_url.password),
            endpoint_url=options.get("endpoint"),
            client_kwargs={"region_name": self._region},
            config_kwargs={"retries": {"total_max_attempts": 2, "mode": "standard"}},
            default_block_size=BLOCK_BYTES,
            max_concurrency=4,
            use_listings_cache=False,
        )
        self._filesystem.retries = 2

    def initialize_store(self) -> None:
        # AWS rejects a LocationConstraint of us-east-1, its default region.
        location_options = {"CreateBucketConfiguration": {"LocationConstraint": self._region}}
        # Credentials that are restricted to one prefix cannot inspect or create the bucket.
        with _translate_s3_errors(), suppress(PermissionError, FileExistsError):
            try:
                self._filesystem.call_s3("head_bucket", Bucket=self._bucket_name)
            except FileNotFoundError:
                options = {} if self._region in (None, "us-east-1") else location_options
                self._filesystem.call_s3("create_bucket", Bucket=self._bucket_name, **options)
        super().initialize_store()

    def put_path(self, source_path: Path, path: str) -> None:
        source_files = sorted(source_path.iterdir()) if source_path.is_dir() else [source_path]
        target_paths = [
            self._get_full_path(path if file == source_path else f"{path}/{file.name}")
            for file in source_files
        ]
        with _translate_s3_errors():
            self._filesystem.put(
                [str(file) for file in source_files], target_paths, chunksize=BLOCK_BYTES, batch_size=8
            )

    def put_atomically(self, source_path: Path, path: str) -> None:
        self.put_path(source_path, path)

    def open_file(self, path: str) -> BinaryIO:
        return io.BufferedReader(_S3ObjectReader(self._filesystem, self._get_full_path(path)))

    @contextmanager
    def get_local_path(self, path: str) -> Iterator[Path]:
        if not (paths := self.list_paths(path)):
            raise FileNotFoundError(errno.ENOENT, "Path not found in the file store", path)
        with tempfile.TemporaryDirectory() as temp_directory:
            local_paths = [str(Path(temp_directory, object_path)) for object_path in paths]
            with _translate_s3_errors():
                self._filesystem.get(
                    [self._get_full_path(object_path) for object_path in paths], local_paths, batch_size=8
                )
            yield Path(temp_directory, path)

    def list_paths(self, path: str) -> list[str]:
        parent, _, name = self._get_full_path(path).rpartition("/")
        with _translate_s3_errors():
            prefix_matches = self._filesystem.find(parent, prefix=name)
        relative_paths = (
            key.removeprefix(f"{self._root}/") for key in prefix_matches if not key.endswith("/")
        )
        return sorted(key for key in relative_paths if Path(key).is_relative_to(path))

    def remove_path(self, path: str) -> None:
        self._abort_uploads(self._get_object_key(path))
        # Do not use `rm`: it does not report objects that the server failed to delete.
        keys = [{"Key": self._get_object_key(object_path)} for object_path in self.list_paths(path)]
        for batch_start in range(0, len(keys), _DELETE_BATCH_SIZE):
            delete_request = {"Objects": keys[batch_start : batch_start + _DELETE_BATCH_SIZE], "Quiet": True}
            with _translate_s3_errors():
                response = self._filesystem.call_s3(
                    "delete_objects", Bucket=self._bucket_name, Delete=delete_request
                )
            if deletion_errors := response.get("Errors"):
                raise StoreError(deletion_errors[0]["Code"])

    def _abort_uploads(self, key: str) -> None:
        """Abort incomplete multipart uploads at or below `key`. Object listings omit their parts."""
        with _translate_s3_errors():
            response = self._filesystem.call_s3(
                "list_multipart_uploads", Bucket=self._bucket_name, Prefix=key
            )
        for upload in response.get("Uploads", []):
            if Path(upload["Key"]).is_relative_to(key):
                upload_parameters = {
                    "Bucket": self._bucket_name,
                    "Key": upload["Key"],
                    "UploadId": upload["UploadId"],
                }
                with suppress(FileNotFoundError), _translate_s3_errors():
                    self._filesystem.call_s3("abort_multipart_upload", **upload_parameters)

    def _get_full_path(self, path: str) -> str:
        return f"{self._root}/{path}"

    def _get_object_key(self, path: str) -> str:
        return self._get_full_path(path).partition("/")[2]


class _S3ObjectReader(io.RawIOBase):
    """Reads an object in blocks. The first is fetched on opening, so a small object needs one request."""

    def __init__(self, filesystem: S3FileSystem, full_path: str) -> None:
        self._filesystem, self._full_path, self._position = filesystem, full_path, 0
        try:
            self._fetch_block()
        except _RangeNotSatisfiableError:
            self._block_offset, self._block = 0, b""
        with _translate_s3_errors():
            self._object_size = (
                len(self._block) if len(self._block) < BLOCK_BYTES else filesystem.size(full_path)
            )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._object_size)[whence]) < 0:
            raise OSError(errno.EINVAL, f"The seek position must not be negative, got {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._object_size:
            return 0
        if not 0 <= self._position - self._block_offset < len(self._block):
            self._fetch_block()
        chunk = memoryview(self._block)[self._position - self._block_offset :][: len(buffer)]
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)

    def _fetch_block(self) -> None:
        with _translate_s3_errors():
            block = self._filesystem.cat_file(
                self._full_path, start=self._position, end=self._position + BLOCK_BYTES
            )
        self._block_offset, self._block = self._position, block


class _RangeNotSatisfiableError(Exception):
    """HTTP 416, which S3 returns for any range request on an empty object."""


@contextmanager
def _translate_s3_errors() -> Iterator[None]:
    """Translate S3 client errors to FileNotFoundError, a disk-full OSError or StoreError."""
    try:
        yield
    except (OSError, BotoCoreError, ClientError, TransportError) as error:
        response = getattr(error.__cause__ or error, "response", None) or {}
        error_code = response.get("Error", {}).get("Code")
        status_code = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status_code == 416:
            raise _RangeNotSatisfiableError from None
        if status_code == 507 or error_code == "QuotaExceeded":
            raise OSError(errno.ENOSPC, "The S3 bucket in store_url has no free space") from None
        is_missing_object = isinstance(error, FileNotFoundError) and error_code != "NoSuchBucket"
        if is_missing_object or getattr(error, "errno", None) in DISK_FULL_ERRNOS:
            raise
        raise StoreError(error_code or type(error).__name__) from None
