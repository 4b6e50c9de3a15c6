"""Operations on uploads and jobs. Every query is restricted to the rows of the requesting tenant."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

from sqlalchemy import Connection, Select, Table, delete, insert, select, tuple_

from shapward.errors import OptionError, ShapwardError, format_names
from shapward.registry import METHODS
from shapward_jobs.audit_log import AuditLogEntry
from shapward_jobs.backend import Backend
from shapward_jobs.database.engine import Database, DatabaseFullError, Record, acquire_advisory_lock
from shapward_jobs.database.records import StoredJob, StoredUpload
from shapward_jobs.database.schema import (
    RESOURCE_TYPES,
    UNFINISHED_STATUSES,
    DatabaseTime,
    ResourceType,
    generate_id,
    get_resource_directory,
    get_resource_type,
    jobs,
    steps,
    uploads,
    uses,
)
from shapward_jobs.errors import ConflictError, NotFoundError
from shapward_jobs.job_spec import RELEASE_VERSION, JobSpec, StoredInput
from shapward_jobs.queue import leases
from shapward_jobs.queue.dispatch import dispatch_ready_steps
from shapward_jobs.storage import garbage_collection
from shapward_jobs.storage.encryption import get_data_key_path
from shapward_jobs.tenants import quotas

_RESOURCE_LABELS = {"dataset": "data set", "model": "model", "job": "job"}
ACCEPTED_RESOURCE_TYPES: dict[str, tuple[ResourceType, ...]] = {
    "model": ("model", "job"),
    "table": ("dataset",),
    "values": ("job", "dataset"),
}
_ORPHAN_TIMEOUT_SECONDS = 3600
"""The files of an upload that was never committed are removed after this long."""


class IdempotencyKey(NamedTuple):
    """Identifies a request that may be retried. It is stored and deleted with the row that it creates."""

    key: str | None = None
    """The hash of the request's `Idempotency-Key` header."""
    fingerprint: str | None = None
    """The hash of the request's content, which a retry must match."""


_NO_IDEMPOTENCY_KEY = IdempotencyKey()


class DuplicateRequestError(ShapwardError):
    """The request was already processed. `resource` is the upload or job that it created."""

    def __init__(self, resource: Any) -> None:
        self.resource = resource


@dataclass(frozen=True)
class TenantRepository:
    backend: Backend
    name: str
    audit_entry: AuditLogEntry = field(default_factory=AuditLogEntry)
    """The audit entry of the current request. Every id that is looked up is added to its targets."""

    @overload
    def get_resource(self, resource_type: Literal["job"], resource_id: str) -> StoredJob: ...
    @overload
    def get_resource(self, resource_type: ResourceType, resource_id: str) -> Any: ...
    def get_resource(self, resource_type: ResourceType, resource_id: str) -> Any:
        with self.backend.database.engine.connect() as connection:
            row = self._find_row(connection, (resource_type,), resource_id)
        return self._decrypt_row(row)

    def check_targets_exist(self) -> None:
        """Raise NotFoundError if an upload or job that this request looked up has since been deleted."""
        with self.backend.database.engine.connect() as connection:
            for resource_id in filter(get_resource_type, self.audit_entry.targets):
                self._find_row(connection, RESOURCE_TYPES, resource_id)

    def list_resources(self, resource_type: ResourceType, limit: int, after_id: str | None) -> list[Any]:
        """Return up to `limit` resources of `resource_type`, newest first, starting after `after_id`."""
        table = _get_table(resource_type)
        query = self._build_tenant_query(resource_type).order_by(table.c.id.desc()).limit(limit)
        while True:
            rows = self.backend.database.fetch_rows(query.where(table.c.id < after_id) if after_id else query)
            with suppress(NotFoundError):  # A row was deleted concurrently: repeat the query.
                return [self._decrypt_row(row) for row in rows]

    def check_admission(self, resource_type: ResourceType, idempotency_key: IdempotencyKey) -> None:
        """Run the idempotency and quota checks of `add_upload` and `submit_job` before inputs are read."""
        with self.backend.database.engine.connect() as connection:
            self._check_idempotency_and_quota(connection, resource_type, idempotency_key, 0)

    def add_upload(
        self,
        resource_type: ResourceType,
        file_path: Path,
        options: Mapping[str, Any],
        description: Mapping[str, Any],
        idempotency_key: IdempotencyKey = _NO_IDEMPOTENCY_KEY,
    ) -> StoredUpload:
        upload_id, size_bytes = generate_id(resource_type), file_path.stat().st_size
        path = f"{get_resource_directory(upload_id)}/{file_path.name}"
        with self.backend.database.begin_write() as connection:
            for uncommitted_path in (get_resource_directory(upload_id), get_data_key_path(upload_id)):
                garbage_collection.schedule_deletion(connection, uncommitted_path, _ORPHAN_TIMEOUT_SECONDS)
        self.backend.store.put_path(file_path, path)
        with self._begin_insert(
            resource_type, upload_id, idempotency_key, size_bytes, options=options, description=description
        ) as (
            connection,
            row,
        ):
            garbage_collection.cancel_deletion(connection, get_resource_directory(upload_id))
            garbage_collection.cancel_deletion(connection, get_data_key_path(upload_id))
            insert_statement = insert(uploads).values(**row, kind=resource_type, path=path, size=size_bytes)
            upload = connection.execute(insert_statement.returning(uploads)).one()
        return self._decrypt_row(upload)

    def build_job_spec(
        self, method_name: str, input_ids: Mapping[str, str], options: dict[str, Any]
    ) -> JobSpec:
        """Resolve `input_ids` to stored inputs, and return the job specification.

        If `input_ids` has no "data" and the values come from a job, that job's "data" input is reused.
        """
        inputs: dict[str, StoredInput] = {}
        for input_spec in METHODS[method_name].inputs:
            if (resource_id := input_ids.get(input_spec.name)) is None:
                continue
            try:
                with self.backend.database.engine.connect() as connection:
                    row = self._find_row(connection, ACCEPTED_RESOURCE_TYPES[input_spec.kind], resource_id)
                resource = self._decrypt_row(row)
            except NotFoundError as error:
                raise NotFoundError(f"{input_spec.name}: {error}") from None
            if isinstance(resource, StoredJob):
                require_result(resource)
                inputs[input_spec.name] = StoredInput(id=resource_id, path=resource.path)
                if input_spec.kind == "values" and "data" not in input_ids and "data" in resource.spec.inputs:
                    inputs["data"] = resource.spec.inputs["data"]
            else:
                inputs[input_spec.name] = StoredInput(
                    id=resource_id, path=resource.path, options=resource.options
                )
        return JobSpec(release=RELEASE_VERSION, kind=method_name, options=options, inputs=inputs)

    def submit_job(
        self, job_spec: JobSpec, idempotency_key: IdempotencyKey = _NO_IDEMPOTENCY_KEY
    ) -> StoredJob:
        job_id = generate_id("job")
        with self._begin_insert(
            "job", job_id, idempotency_key, 0, order=job_spec.model_dump(mode="json")
        ) as (connection, row):
            source_ids = {source_id.id for source_id in job_spec.inputs.values()}
            for source_id in source_ids:
                self._find_row(connection, RESOURCE_TYPES, source_id)
            source_ids.update(
                connection.scalars(select(uses.c.source_id).where(uses.c.job_id.in_(source_ids)))
            )
            job = connection.execute(insert(jobs).values(row).returning(jobs)).one()
            connection.execute(
                insert(uses), [{"job_id": job_id, "source_id": source_id} for source_id in source_ids]
            )
            connection.execute(insert(steps).values(job_id=job_id, number=0))
        dispatch_ready_steps(self.backend)
        return self._decrypt_row(job)

    def cancel_job(self, job_id: str) -> StoredJob:
        with self.backend.database.begin_write() as connection:
            job = self._find_row(connection, ("job",), job_id, for_update=True)
            if job.status in UNFINISHED_STATUSES:
                leases.end_job(connection, job_id, "dismissed")
            elif job.status != "dismissed":
                raise ConflictError(f"The job has already ended: its status is {job.status!r}.")
            self._write_audit_entry(connection)
        garbage_collection.collect_garbage(self.backend, [job_id])
        return self.get_resource("job", job_id)

    def delete_resource(self, resource_type: ResourceType, resource_id: str, *, cascade: bool) -> None:
        """Delete the row and files of `resource_id`. With `cascade`, also delete all dependent jobs."""
        with self.backend.database.begin_write() as connection:
            # The lock prevents a concurrent submission from using the resource that is being deleted.
            acquire_advisory_lock(connection, self.name)
            self._find_row(connection, (resource_type,), resource_id, for_update=True)
            dependents_query = (
                self._build_tenant_query("job")
                .join(uses)
                .where(uses.c.source_id == resource_id)
                .order_by(jobs.c.id)
            )
            dependent_jobs = connection.execute(dependents_query.with_for_update(of=jobs)).all()
            if not cascade:
                _check_no_dependent_jobs(resource_type, dependent_jobs)
            for deleted_id in [*(job.id for job in dependent_jobs if cascade), resource_id]:
                table = _get_table(get_resource_type(deleted_id))
                connection.execute(delete(table).where(table.c.tenant == self.name, table.c.id == deleted_id))
                self.audit_entry.add_targets(deleted_id)
                garbage_collection.schedule_deletion(connection, get_data_key_path(deleted_id))
                garbage_collection.schedule_deletion(connection, get_resource_directory(deleted_id))
                if table is jobs:
                    garbage_collection.schedule_deletion(
                        connection, get_resource_directory(deleted_id), leases.SECOND_CLEANUP_DELAY_SECONDS
                    )
            self._write_audit_entry(connection)
        garbage_collection.collect_garbage(self.backend, self.audit_entry.targets)

    @contextmanager
    def _begin_insert(
        self,
        resource_type: ResourceType,
        resource_id: str,
        idempotency_key: IdempotencyKey,
        size_bytes: int,
        **encrypted_fields: Any,
    ) -> Iterator[tuple[Connection, dict[str, Any]]]:
        """Yield the transaction that inserts an upload or job, and the column values common to both."""
        ciphertext = self.backend.record_cipher.create_key_and_encrypt(
            resource_id, {**encrypted_fields, "fingerprint": idempotency_key.fingerprint}
        )
        try:
            with self.backend.database.begin_write() as connection:
                acquire_advisory_lock(connection, self.name)
                self._check_idempotency_and_quota(connection, resource_type, idempotency_key, size_bytes)
                row = {
                    "id": resource_id,
                    "tenant": self.name,
                    "sealed": ciphertext,
                    "idempotency_key": idempotency_key.key,
                }
                yield connection, row | {"created_at": DatabaseTime()}
                self.audit_entry.add_targets(resource_id)
                self._write_audit_entry(connection)
        except (ShapwardError, DatabaseFullError):
            # After any other error the commit may have succeeded, so the files must be retained.
            self.backend.store.remove_path(get_resource_directory(resource_id))
            self.backend.store.remove_path(get_data_key_path(resource_id))
            raise

    def _check_idempotency_and_quota(
        self,
        connection: Connection,
        resource_type: ResourceType,
        idempotency_key: IdempotencyKey,
        size_bytes: int,
    ) -> None:
        duplicate_query = self._build_tenant_query(resource_type).where(
            _get_table(resource_type).c.idempotency_key == idempotency_key.key
        )
        if idempotency_key.key and (row := connection.execute(duplicate_query).first()):
            self.audit_entry.add_targets(row.id)
            if (resource := self._decrypt_row(row)).fingerprint == idempotency_key.fingerprint:
                raise DuplicateRequestError(resource)
            raise OptionError("The Idempotency-Key was already used for a different request. Use a new key.")
        limits = self.backend.settings.get_tenant_limits(self.name)
        quotas.check_quota(
            connection, self.name, limits, added_bytes=size_bytes, is_job=resource_type == "job"
        )

    def _write_audit_entry(self, connection: Connection) -> None:
        self.audit_entry.tenant = self.name
        self.audit_entry.write_entry(connection)

    def _decrypt_row(self, row: Record) -> Any:
        try:
            return (StoredJob if get_resource_type(row.id) == "job" else StoredUpload).from_row(
                row, self.backend.record_cipher
            )
        except FileNotFoundError:
            with self.backend.database.engine.connect() as connection:
                self._find_row(connection, RESOURCE_TYPES, row.id)
            raise

    def _build_tenant_query(self, resource_type: str) -> Select[Any]:
        if resource_type == "job":
            return select(jobs).where(jobs.c.tenant == self.name)
        return select(uploads).where(uploads.c.tenant == self.name, uploads.c.kind == resource_type)

    def _find_row(
        self,
        connection: Connection,
        resource_types: Sequence[ResourceType],
        resource_id: str,
        *,
        for_update: bool = False,
    ) -> Record:
        self.audit_entry.add_targets(resource_id)
        if (resource_type := get_resource_type(resource_id)) and resource_type in resource_types:
            query = self._build_tenant_query(resource_type).where(
                _get_table(resource_type).c.id == resource_id
            )
            if row := connection.execute(query.with_for_update() if for_update else query).first():
                return row
        raise NotFoundError(
            f"There is no {' or '.join(_RESOURCE_LABELS[allowed_type] for allowed_type in resource_types)} "
            f"with the id {resource_id[:80]!r}."
        )


def find_jobs(
    database: Database, tenant_job_pairs: Collection[tuple[str, str]]
) -> dict[tuple[str, str], Record]:
    """Fetch the job rows for `tenant_job_pairs` in one query, keyed by (tenant, job id)."""
    valid_pairs = [
        (tenant, job_id) for tenant, job_id in tenant_job_pairs if get_resource_type(job_id) == "job"
    ]
    query = select(jobs).where(
        jobs.c.id.in_([job_id for _, job_id in valid_pairs]),
        tuple_(jobs.c.tenant, jobs.c.id).in_(valid_pairs),
    )
    return {(row.tenant, row.id): row for row in database.fetch_rows(query)}


def require_result(job: StoredJob) -> None:
    if job.status != "successful":
        error_detail = f" {job.error['detail']}" if job.error else ""
        raise ConflictError(f"Job {job.id} has no result: its status is {job.status!r}.{error_detail}")


def _get_table(resource_type: str | None) -> Table:
    return jobs if resource_type == "job" else uploads


def _check_no_dependent_jobs(resource_type: ResourceType, dependent_jobs: Sequence[Record]) -> None:
    if unfinished_job_ids := [job.id for job in dependent_jobs if job.status in UNFINISHED_STATUSES]:
        raise ConflictError(
            f"Unfinished jobs depend on this {_RESOURCE_LABELS[resource_type]}: "
            f"{format_names(unfinished_job_ids)}. Wait for them to finish, cancel them, or pass cascade=true "
            "to delete all dependent jobs."
        )
    # Results and error messages contain values from the data set, so they must be deleted with it.
    if resource_type == "dataset" and dependent_jobs:
        raise ConflictError(
            f"Jobs contain data from this data set: {format_names(job.id for job in dependent_jobs)}. "
            "Delete them first, or pass cascade=true to also delete them and their results."
        )
