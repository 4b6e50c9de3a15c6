"""A low-level client with one method for each REST API operation."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO, Literal, Self
from urllib.parse import quote

import httpx
import numpy as np
from pydantic_core import to_json

from shapward.client.transport import Transport, convert_problem_to_error
from shapward.errors import ModelError, OptionError, ServiceError, ShapwardError, TableError
from shapward.file_names import SUMMARY_FILE
from shapward.reports.file_names import is_report_file, remove_report_files
from shapward.tables import write_frame
from shapward.tables.in_memory import convert_to_dataframe, is_record_list

Record = dict[str, Any]
ResourceReference = str | Record
"""A resource id, or a response body with an `id` field."""


class RestClient:
    def __init__(
        self, url: str | None = None, key: str | None = None, *, patience: float = 120, verify: Any = True
    ) -> None:
        """Create a client. `url` and `key` default to SHAPWARD_URL and SHAPWARD_KEY.

        Requests are retried for `patience` seconds while the service is unavailable. HTTPS uses the system's
        CA certificates; pass an `ssl.SSLContext` as `verify` for other CAs, or for a client certificate.
        """
        url, key = url or os.environ.get("SHAPWARD_URL"), (key or os.environ.get("SHAPWARD_KEY", "")).strip()
        if not url or not key:
            raise OptionError("url and key are required. Pass them, or set SHAPWARD_URL and SHAPWARD_KEY.")
        self._transport = Transport(url, key, patience, verify)

    def close(self) -> None:
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def upload_dataset(
        self,
        table: Any,
        *,
        id_columns: Any = None,
        missing_codes: Any = None,
        sheet: Any = None,
        header_rows: Any = None,
        encoding: Any = None,
        separator: Any = None,
    ) -> Record:
        """Upload a DataFrame, an array, a file, or a list of files to join. The response has its `id`."""
        with ExitStack() as stack:
            temporary_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            tables = table if isinstance(table, list | tuple) and not is_record_list(table) else [table]
            paths = [
                _to_table_file(source_table, temporary_directory / f"table-{i + 1}")
                for i, source_table in enumerate(tables)
            ]
            files = [(path.name, stack.enter_context(_open_file(path, TableError))) for path in paths]
            return self._upload_files(
                "datasets",
                files,
                id_columns=id_columns,
                missing_codes=missing_codes,
                sheet=sheet,
                header_rows=header_rows,
                encoding=encoding,
                separator=separator,
            )

    def upload_model(
        self,
        model: Any,
        *,
        missing: Any = None,
        categories: Any = None,
        features: Any = None,
        offset_column: str | None = None,
        prediction_column: str | None = None,
        data: Any = None,
    ) -> Record:
        """Upload a model file, or an in-memory model in a data-only format. The response has its `id`.

        The export of an in-memory model is first verified against that model on the table `data`, if given.
        """
        fields = {
            "missing": missing,
            "categories": categories,
            "features": features,
            "offset_column": offset_column,
            "prediction_column": prediction_column,
        }
        if isinstance(model, str | PathLike) and not Path(model).is_dir():
            with _open_file(Path(model), ModelError) as file:
                return self._upload_files("models", [(Path(model).name, file)], **fields)
        from shapward.models.base import Model
        from shapward.models.loading import export_model

        export = export_model(model)
        # The options that name columns are not part of the export, but of the call to `load_model`.
        model_options = (
            model.origin[1] if isinstance(model, Model) and model.origin else {}
        ) | export._asdict()
        fields = {name: model_options.get(name) if value is None else value for name, value in fields.items()}
        if data is not None:
            from shapward.client.export_verification import check_export

            check_export(model, export, fields, data)
        return self._upload_files("models", [(export.filename, export.content)], **fields)

    def get(self, id: ResourceReference) -> Record:
        """Return the data set, model or job with this `id`."""
        return self._transport.request_json("GET", _build_resource_path(id))

    def list(self, resource: Literal["datasets", "models", "jobs"]) -> Iterator[Record]:
        """Yield all of the tenant's resources of type `resource`, newest first."""
        page_url = f"/v1/{resource}"
        while page_url:
            page = self._transport.request_json("GET", page_url)
            yield from page["items"]
            page_url = page["next"]

    def delete(self, id: ResourceReference, *, cascade: bool = False) -> None:
        """Delete a data set, model or job. With `cascade`, also delete the jobs derived from it."""
        self._transport.request_json("DELETE", _build_resource_path(id), params={"cascade": cascade})

    def cancel(self, job: ResourceReference) -> Record:
        return self._transport.request_json("POST", f"{_build_resource_path(job)}/cancel")

    def wait(
        self,
        job: ResourceReference,
        *,
        progress: Callable[[float], None] | None = None,
        timeout: float | None = None,
    ) -> Record:
        """Return the job once it succeeds. Raise if it fails, is cancelled or exceeds `timeout` seconds."""
        job, start_time = get_resource_id(job), time.monotonic()
        while True:
            wait_seconds = 0.25 if progress else 20
            if timeout is not None:
                wait_seconds = min(wait_seconds, max(timeout - (time.monotonic() - start_time), 0))
            job_state = self._transport.request_json(
                "GET", _build_resource_path(job), params={"wait": wait_seconds}
            )
            if progress:
                progress(job_state["progress"])
            if job_state["status"] == "successful":
                return job_state
            if job_state["status"] == "failed":
                raise convert_problem_to_error(job_state["error"])
            if job_state["status"] == "dismissed":
                raise ServiceError(f"Job {job} was cancelled.")
            if timeout is not None and time.monotonic() - start_time > timeout:
                raise ServiceError(
                    f"Job {job} did not finish within timeout={timeout:g} s. It keeps running."
                )

    def download(
        self, job: ResourceReference, folder: str | PathLike[str], *, csv: bool = True, report: bool = True
    ) -> None:
        """Write the result files of `job` to the directory `folder`.

        `csv=False` skips CSV files that have a Parquet equivalent. `report=False` skips the report and its
        figures, which the service takes several seconds to render.
        """
        folder, job_path = Path(folder), _build_resource_path(job)
        names = [
            Path(name).name for name in self._transport.request_json("GET", f"{job_path}/result")["files"]
        ]
        redundant_csv_names = (
            set()
            if csv
            else {
                file_name.removesuffix("parquet") + "csv"
                for file_name in names
                if file_name.endswith(".parquet")
            }
        )
        folder.mkdir(parents=True, exist_ok=True)
        # Write the summary last, so that an interrupted download cannot be loaded as a result.
        (folder / SUMMARY_FILE).unlink(missing_ok=True)
        remove_report_files(folder)
        for name in (
            {name for name in names if report or not is_report_file(name)}
            - redundant_csv_names
            - {SUMMARY_FILE}
        ):
            self._transport.send_request(
                "GET", f"{job_path}/files/{quote(name)}", partial(_save_response, folder / name)
            )
        summary = self._transport.request_json("GET", f"{job_path}/files/{SUMMARY_FILE}")
        (folder / SUMMARY_FILE).write_text(
            json.dumps({**summary, "job": get_resource_id(job)}, indent=1), encoding="utf-8"
        )

    def _upload_files(self, resource: str, files: Sequence[tuple[str, Any]], **fields: Any) -> Record:
        form = {name: _to_form_value(value) for name, value in fields.items() if value is not None}
        return self._transport.request_json(
            "POST", f"/v1/{resource}", files=[("file", file) for file in files], data=form
        )


def get_resource_id(reference: Any) -> Any:
    return reference.get("id") if isinstance(reference, dict) else reference


def _build_resource_path(reference: ResourceReference) -> str:
    resource_id = get_resource_id(reference)
    resource_type = resource_id.partition("_")[0] if isinstance(resource_id, str) else None
    if resource_type not in ("dataset", "model", "job"):
        raise OptionError(f"{resource_id!r} is not the id of a data set, a model or a job.")
    return f"/v1/{resource_type}s/{quote(resource_id, safe='')}"


def _to_table_file(table: Any, stem: Path) -> Path:
    if isinstance(table, str | PathLike):
        return Path(table)
    if isinstance(table, np.ndarray) and table.ndim != 2:
        np.save(path := stem.with_suffix(".npy"), table, allow_pickle=False)
    else:
        write_frame(convert_to_dataframe(table, "table"), path := stem.with_suffix(".parquet"))
    return path


def _open_file(path: Path, error_class: type[ShapwardError]) -> BinaryIO:
    try:
        return path.expanduser().open("rb")
    except OSError as error:
        raise error_class(f"Cannot open {path}: {error.strerror}.") from None


def _to_form_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    serializable_value = dict(value) if isinstance(value, Mapping) else value
    return to_json(serializable_value, fallback=lambda array: array.tolist()).decode()


def _save_response(path: Path, response: httpx.Response) -> None:
    with path.open("wb") as file:
        file.writelines(response.iter_bytes())
