"""The sandbox process that parses uploads, validates jobs and renders reports."""

import zipfile
from pathlib import Path
from typing import Any

from shapward.models.loading import load_model
from shapward.tables import store_table
from shapward_gateway.sandbox.rpc_server import RpcHandler, serve_requests
from shapward_jobs.job_spec import JobSpec
from shapward_jobs.runtime.input_loader import import_methods


class FileProcessor(RpcHandler):
    def warm_up(self) -> None:
        import_methods()

    def read_table(self, files: list[tuple[str, str]], output_path: str, options: dict[str, Any]) -> Any:
        return store_table([(Path(path), name) for path, name in files], Path(output_path), **options)

    def read_model(self, path: str, options: dict[str, Any]) -> dict[str, Any]:
        model = load_model(path, **options)
        attribute_names = ("features", "objective", "task", "n_outputs", "classes", "notes")
        return {name: getattr(model, name) for name in attribute_names} | {
            "categories": dict(model.categories)
        }

    def validate_job(self, job_spec: dict[str, Any]) -> None:
        self._loader.prepare_computation(JobSpec(**job_spec))

    def render_report(self, result_path: str, row: str | None, suffixes: list[str], output_path: str) -> None:
        """Write the report files whose names end with one of `suffixes` to a ZIP file at `output_path`."""
        report = self._loader.load_stored_result(result_path).report(row=row)
        with zipfile.ZipFile(output_path, "w") as archive:
            for name in report.files:
                if name.endswith(tuple(suffixes)):
                    archive.writestr(name, report.render(name))


if __name__ == "__main__":
    serve_requests(FileProcessor)
