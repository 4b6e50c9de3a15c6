"""Upload and job records, built from database rows with their encrypted columns decrypted."""

from dataclasses import dataclass
from typing import Any, Self

from shapward.errors import ShapwardError
from shapward_jobs.database.engine import Record
from shapward_jobs.database.schema import JobStatus
from shapward_jobs.job_spec import JobSpec
from shapward_jobs.storage.encryption import RecordCipher


@dataclass(frozen=True)
class StoredUpload:
    id: str
    created_at: float
    path: str
    options: dict[str, Any]
    description: dict[str, Any]
    fingerprint: str | None

    @classmethod
    def from_row(cls, row: Record, record_cipher: RecordCipher) -> Self:
        return cls(row.id, row.created_at, row.path, **record_cipher.decrypt_value(row.id, row.sealed))


@dataclass(frozen=True)
class StoredJob:
    id: str
    created_at: float
    finished_at: float | None
    status: JobStatus
    progress: float
    path: str
    files: list[str]
    spec: JobSpec
    error: dict[str, str] | None
    fingerprint: str | None

    @classmethod
    def from_row(cls, row: Record, record_cipher: RecordCipher) -> Self:
        decrypted_fields = record_cipher.decrypt_value(row.id, row.sealed)
        internal_error = {"name": "ServiceError", "detail": row.fault} if row.fault else None
        return cls(
            id=row.id,
            created_at=row.created_at,
            finished_at=row.finished_at,
            status=row.status,
            progress=row.progress,
            path=row.path or "",
            files=row.files or [],
            spec=JobSpec(**decrypted_fields["order"]),
            error=record_cipher.decrypt_value(row.id, row.refusal) if row.refusal else internal_error,
            fingerprint=decrypted_fields["fingerprint"],
        )


def encrypt_job_spec(record_cipher: RecordCipher, job: StoredJob, job_spec: JobSpec) -> str:
    """Return the `sealed` column of `job`, with its specification replaced by `job_spec`."""
    return record_cipher.encrypt_value(
        job.id, {"order": job_spec.model_dump(mode="json"), "fingerprint": job.fingerprint}
    )


def encrypt_job_error(record_cipher: RecordCipher, job_id: str, error: ShapwardError) -> str:
    return record_cipher.encrypt_value(job_id, {"name": type(error).__name__, "detail": str(error)})
