"""Create the initial database schema."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Column, Double, ForeignKey, Integer, String

revision = "1"
down_revision = None

_APPEND_ONLY_TRIGGERS = {
    "sqlite": [
        f"CREATE TRIGGER audit_no_{operation} BEFORE {operation} ON audit "
        "BEGIN SELECT RAISE(ABORT, 'The audit trail is append-only'); END"
        for operation in ("update", "delete")
    ],
    "postgresql": [
        "CREATE FUNCTION audit_refuse() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN RAISE EXCEPTION 'The audit trail is append-only'; END $$",
        "CREATE TRIGGER audit_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit "
        "FOR EACH STATEMENT EXECUTE FUNCTION audit_refuse()",
    ],
}


def upgrade() -> None:
    op.create_table(
        "keys",
        Column("id", String, primary_key=True),
        Column("digest", String, nullable=False),
        Column("tenant", String, nullable=False),
        Column("name", String, nullable=False),
        Column("scope", String, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("revoked_at", Double),
    )
    op.create_table(
        "uploads",
        Column("id", String, primary_key=True),
        Column("tenant", String, nullable=False),
        Column("kind", String, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("idempotency_key", String),
        Column("sealed", String, nullable=False),
        Column("path", String, nullable=False),
        Column("size", BigInteger, nullable=False),
    )
    op.create_table(
        "jobs",
        Column("id", String, primary_key=True),
        Column("tenant", String, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("finished_at", Double),
        Column("served_at", Double, nullable=False),
        Column("idempotency_key", String),
        Column("sealed", String, nullable=False),
        Column("status", String, nullable=False),
        Column("progress", Double, nullable=False),
        Column("refusal", String),
        Column("fault", String),
        Column("path", String),
        Column("files", JSON),
        Column("size", BigInteger, nullable=False),
    )
    op.create_table(
        "uses",
        Column("job_id", String, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("source_id", String, primary_key=True),
    )
    op.create_table(
        "steps",
        Column("job_id", String, ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("shard", JSON),
        Column("share", Double, nullable=False),
        Column("state", String, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("losses", Integer, nullable=False),
        Column("worker", String),
        Column("published_at", Double, nullable=False),
        Column("started_at", Double),
        Column("leased_until", Double),
    )
    op.create_table(
        "garbage",
        Column("id", Integer, primary_key=True),
        Column("path", String, nullable=False),
        Column("due_at", Double, nullable=False),
    )
    op.create_table(
        "webhooks",
        Column("id", String, primary_key=True),
        Column("tenant", String, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("sealed", String, nullable=False),
        Column("last_outcome", String),
    )
    op.create_table(
        "deliveries",
        Column("webhook_id", String, ForeignKey("webhooks.id", ondelete="CASCADE"), primary_key=True),
        Column("job_id", String, primary_key=True),
        Column("status", String, nullable=False),
        Column("ended_at", Double, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("due_at", Double, nullable=False),
    )
    op.create_table(
        "audit",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("at", Double, nullable=False),
        Column("tenant", String),
        Column("actor", String, nullable=False),
        Column("action", String, nullable=False),
        Column("targets", String, nullable=False),
        Column("status", Integer),
        Column("request_id", String),
        Column("address", String),
    )
    for statement in _APPEND_ONLY_TRIGGERS[op.get_bind().dialect.name]:
        op.execute(statement)
    op.create_index("audit_of_tenant", "audit", ["tenant", "id"])
    op.create_index("keys_by_digest", "keys", ["digest"], unique=True)
    op.create_index(
        "uploads_by_idempotency_key", "uploads", ["tenant", "kind", "idempotency_key"], unique=True
    )
    op.create_index("jobs_by_idempotency_key", "jobs", ["tenant", "idempotency_key"], unique=True)
    op.create_index("uploads_of_tenant", "uploads", ["tenant", "kind", "id"])
    op.create_index("jobs_of_tenant", "jobs", ["tenant", "id"])
    op.create_index("jobs_by_status", "jobs", ["status"])
    op.create_index("uses_of_source", "uses", ["source_id"])
    op.create_index("steps_by_state", "steps", ["state"])
