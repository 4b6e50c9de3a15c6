"""The sandbox process that serves synchronous explanations and caches their explainers."""

import gc
from typing import Any

from shapward.methods.shapley.online import OnlineExplainer, Record
from shapward.methods.shapley.options import ShapleyOptions
from shapward_gateway.sandbox.rpc_server import RpcHandler, serve_requests
from shapward_jobs.job_spec import JobSpec
from shapward_jobs.runtime.cache import LruCache
from shapward_jobs.runtime.input_loader import InputLoader

MAX_CACHED_EXPLAINERS = 16
MAX_MEMORY_MB = 1000
"""While the process uses more memory than this, a cache miss evicts other explainers."""


class ExplanationHandler(RpcHandler):
    """Explains rows. The gateway has already checked that the inputs exist and belong to the tenant."""

    def __init__(self, loader: InputLoader) -> None:
        super().__init__(loader)
        self._cache: LruCache[str, tuple[JobSpec, OnlineExplainer]] = LruCache(
            MAX_CACHED_EXPLAINERS, MAX_MEMORY_MB
        )

    def explain(
        self,
        job_spec: dict[str, Any],
        rows: list[Record],
        missing_codes: Any,
        allow_extrapolation: bool = False,
    ) -> dict[str, Any]:
        return self._get_explainer(JobSpec(**job_spec)).explain_records(
            rows, missing_codes, allow_extrapolation
        )

    def _get_cached_paths(self) -> set[str]:
        return (
            super()
            ._get_cached_paths()
            .union(*(_get_input_paths(job_spec) for job_spec, _ in self._cache.copy_entries().values()))
        )

    def _evict_paths(self, paths: set[str]) -> None:
        super()._evict_paths(paths)
        self._cache.evict_keys(
            [
                key
                for key, (job_spec, _) in self._cache.copy_entries().items()
                if _get_input_paths(job_spec) & paths
            ]
        )
        gc.collect()

    def _get_explainer(self, job_spec: JobSpec) -> OnlineExplainer:
        _, explainer = self._cache.get_or_load(
            job_spec.model_dump_json(), lambda: (job_spec, self._load_explainer(job_spec))
        )
        return explainer

    def _load_explainer(self, job_spec: JobSpec) -> OnlineExplainer:
        background = job_spec.inputs.get("background")
        return OnlineExplainer(
            self._loader.load_stored_model(job_spec.inputs["model"]),
            background and self._loader.load_stored_table(background),
            ShapleyOptions.parse(job_spec.options),
        )


def _get_input_paths(job_spec: JobSpec) -> set[str]:
    return {source.path for source in job_spec.inputs.values()}


if __name__ == "__main__":
    serve_requests(ExplanationHandler)
