"""The database schema. Timestamps are Unix seconds on the database's clock, which all hosts share.

No column stores a patient value in plaintext: see `storage.encryption`.
"""

import re
import secrets
import time
from typing import Any, Literal, get_args

from sqlalchemy import JSON, BigInteger, Column, Double, ForeignKey, Index, Integer, MetaData, String, Table
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

ResourceType = Literal["dataset", "model", "job"]
RESOURCE_TYPES: tuple[ResourceType, ...] = get_args(ResourceType)
JobStatus = Literal["accepted", "running", "successful", "failed", "dismissed"]
UNFINISHED_STATUSES = ("accepted", "running")

metadata = MetaData()

keys = Table(
    "keys",
    metadata,
    Column("id", String, primary_key=True),
    Column("digest", String, nullable=False),
    Column("tenant", String, nullable=False),
    Column("name", String, nullable=False),
    Column("scope", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Index("keys_by_digest", "digest", unique=True),
)

uploads = Table(
    "uploads",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False),
    Column("kind", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("idempotency_key", String),
    Column("sealed", String, nullable=False),
    Column("path", String, nullable=False),
    Column("size", BigInteger, nullable=False),
    Index("uploads_of_tenant", "tenant", "kind", "id"),
    Index("uploads_by_idempotency_key", "tenant", "kind", "idempotency_key", unique=True),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("served_at", Double, nullable=False, default=0),
    Column("idempotency_key", String),
    Column("sealed", String, nullable=False),
    Column("status", String, nullable=False, default="accepted"),
    Column("progress", Double, nullable=False, default=0),
    # `refusal` is a library error, encrypted because it may contain patient values. `fault` is the
    # plaintext message of an internal error.
    Column("refusal", String),
    Column("fault", String),
    Column("path", String),
    Column("files", JSON),
    Column("size", BigInteger, nullable=False, default=0),
    Index("jobs_of_tenant", "tenant", "id"),
    Index("jobs_by_status", "status"),
    Index("jobs_by_idempotency_key", "tenant", "idempotency_key", unique=True),
)

# The direct and transitive inputs of each job, so that one query finds all dependents of a deleted resource.
uses = Table(
    "uses",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("source_id", String, primary_key=True),
    Index("uses_of_source", "source_id"),
)

# Only unfinished jobs have steps. A step with a NULL shard coordinates: it plans a stage or merges.
steps = Table(
    "steps",
    metadata,
    Column("job_id", ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("shard", JSON(none_as_null=True)),
    Column("share", Double, nullable=False, default=0),
    Column("state", String, nullable=False, default="ready"),
    Column("attempt", Integer, nullable=False, default=0),
    Column("losses", Integer, nullable=False, default=0),
    Column("worker", String),
    Column("published_at", Double, nullable=False, default=0),
    Column("started_at", Double),
    Column("leased_until", Double),
    Index("steps_by_state", "state"),
)

garbage = Table(
    "garbage",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("path", String, nullable=False),
    Column("due_at", Double, nullable=False),
)

webhooks = Table(
    "webhooks",
    metadata,
    Column("id", String, primary_key=True),
    Column("tenant", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("sealed", String, nullable=False),
    Column("last_outcome", String),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("webhook_id", ForeignKey("webhooks.id", ondelete="CASCADE"), primary_key=True),
    Column("job_id", String, primary_key=True),
    Column("status", String, nullable=False),
    Column("ended_at", Double, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
)

# Append-only: triggers reject every modification except INSERT.
audit = Table(
    "audit",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("at", Double, nullable=False),
    Column("tenant", String),
    Column("actor", String, nullable=False),
    Column("action", String, nullable=False),
    Column("targets", String, nullable=False),
    Column("status", Integer),
    Column("request_id", String),
    Column("address", String),
    Index("audit_of_tenant", "tenant", "id"),
)


class DatabaseTime(FunctionElement[float]):
    type = Double()
    inherit_cache = True


@compiles(DatabaseTime, "sqlite")
def _compile_time_for_sqlite(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(DatabaseTime, "postgresql")
def _compile_time_for_postgresql(*_: Any, **__: Any) -> str:
    return "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"


ID_PATTERN = rf"^({'|'.join(RESOURCE_TYPES)})_[0-9a-f]{{32}}$"
ANY_ID_REGEX = re.compile(rf"({'|'.join(RESOURCE_TYPES)}|key|webhook)_[0-9a-f]{{32}}")


def generate_id(resource_type: ResourceType | Literal["key", "webhook"]) -> str:
    """Return a new id for `resource_type`. Ids sort by creation time, so they serve as pagination cursors."""
    return f"{resource_type}_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def get_resource_type(resource_id: str) -> str | None:
    match = re.fullmatch(ID_PATTERN, resource_id)
    return match[1] if match else None


def get_resource_directory(resource_id: str) -> str:
    """Return the store directory that contains the files of the upload or job `resource_id`."""
    return f"{get_resource_type(resource_id)}s/{resource_id}"
