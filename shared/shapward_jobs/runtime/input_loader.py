"""Build a computation from a `JobSpec`. This parses uploads, so only supervised processes import it."""

from contextlib import suppress
from typing import Any

from shapward.execution.computation import Computation
from shapward.models.base import Model
from shapward.models.loading import load_model
from shapward.registry import METHODS, load_result
from shapward.reports.reportable_result import ReportableResult
from shapward.tables import load_table
from shapward_jobs.database.schema import get_resource_type
from shapward_jobs.job_spec import JobSpec, StoredInput
from shapward_jobs.runtime.cache import LruCache
from shapward_jobs.storage.base import Store

_MAX_CACHED_MODELS = 2


class InputLoader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._model_cache: LruCache[str, Model] = LruCache(_MAX_CACHED_MODELS)  # by store path

    def prepare_computation(self, job_spec: JobSpec) -> Computation[ReportableResult]:
        """Load and validate the inputs of `job_spec`, and return its computation."""
        method = METHODS[job_spec.kind]
        model_input_names = {input_spec.name for input_spec in method.inputs if input_spec.kind == "model"}
        inputs_by_id = {
            stored_input.id: (stored_input, name in model_input_names)
            for name, stored_input in job_spec.inputs.items()
        }
        objects_by_id = {
            resource_id: (self.load_stored_model if is_model else self.load_stored_table)(stored_input)
            for resource_id, (stored_input, is_model) in inputs_by_id.items()
        }
        inputs = {
            input_spec.name: objects_by_id[job_spec.inputs[input_spec.name].id]
            if input_spec.name in job_spec.inputs
            else None
            for input_spec in method.inputs
        }
        return method.prepare_computation(method.options.parse(job_spec.options), **inputs)

    def load_stored_result(self, path: str) -> ReportableResult:
        with self._store.get_local_path(path) as result_directory:
            return load_result(result_directory)

    def load_stored_model(self, stored_input: StoredInput) -> Model:
        def load_from_store() -> Model:
            with self._store.get_local_path(stored_input.path) as path:
                return load_model(path, **stored_input.options)

        return self._model_cache.get_or_load(stored_input.path, load_from_store)

    def load_stored_table(self, stored_input: StoredInput) -> Any:
        """Load `stored_input` as a table, or as a result if it references a job."""
        if get_resource_type(stored_input.id) == "job":
            return self.load_stored_result(stored_input.path)
        with self._store.get_local_path(stored_input.path) as path:
            return load_table(path)

    def get_cached_model_paths(self) -> set[str]:
        """Return the store paths of the cached models."""
        return set(self._model_cache.copy_entries())

    def find_deleted_paths(self, paths: set[str]) -> set[str]:
        """Return the `paths` that no longer exist in the store, or an empty set if it is unavailable."""
        try:
            return {path for path in paths if not self._store.list_paths(path)}
        except OSError:
            return set()

    def evict_models(self, paths: set[str]) -> None:
        self._model_cache.evict_keys(paths)


def import_methods() -> None:
    """Import the modules of all methods, so that the first job does not incur the import time."""
    for method in METHODS.values():
        # A method with a missing dependency fails only its jobs, not the process.
        with suppress(ImportError):
            method.import_modules()
