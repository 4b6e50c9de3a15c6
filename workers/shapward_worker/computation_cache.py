"""An LRU cache of computations, so that a job's inputs are loaded and tabulated once per worker."""

from typing import NamedTuple

from sqlalchemy import select

from shapward.execution.computation import Computation
from shapward.reports.reportable_result import ReportableResult
from shapward_jobs.backend import Backend
from shapward_jobs.database.schema import UNFINISHED_STATUSES, jobs
from shapward_jobs.job_spec import JobSpec
from shapward_jobs.runtime.cache import LruCache
from shapward_jobs.runtime.input_loader import InputLoader
from shapward_worker.shard_outputs import ShardOutputCache

MAX_CACHED_JOBS = 6
MAX_MEMORY_MB = 800
"""While the process uses more memory than this, other jobs and all cached models are evicted."""


class PreparedJob(NamedTuple):
    computation: Computation[ReportableResult]
    output_cache: ShardOutputCache


class ComputationCache:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._loader = InputLoader(backend.store)
        self._jobs: LruCache[str, PreparedJob] = LruCache(
            MAX_CACHED_JOBS,
            MAX_MEMORY_MB,
            on_evict=lambda prepared_job: prepared_job.output_cache.clear_cache(),
        )

    def get_or_prepare(self, job_id: str, job_spec: JobSpec) -> PreparedJob:
        # Also on a cache hit, because a computation allocates more memory as its shards run.
        self._jobs.evict_until_key_fits(job_id)
        if self._jobs.exceeds_memory_limit():
            self._loader.evict_models(self._loader.get_cached_model_paths())
        return self._jobs.get_or_load(job_id, lambda: self._prepare_job(job_spec))

    def evict_ended_jobs(self) -> None:
        if job_ids := set(self._jobs.copy_entries()):
            unfinished_query = select(jobs.c.id).where(
                jobs.c.id.in_(job_ids), jobs.c.status.in_(UNFINISHED_STATUSES)
            )
            self._jobs.evict_keys(
                job_ids - {job.id for job in self._backend.database.fetch_rows(unfinished_query)}
            )

    def evict_deleted_models(self) -> None:
        self._loader.evict_models(self._loader.find_deleted_paths(self._loader.get_cached_model_paths()))

    def _prepare_job(self, job_spec: JobSpec) -> PreparedJob:
        return PreparedJob(self._loader.prepare_computation(job_spec), ShardOutputCache(self._backend.store))
