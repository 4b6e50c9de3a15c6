"""The webhook outbox. A message is inserted in the transaction that ends its job, and deleted on delivery."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Connection, and_, delete, insert, literal, select, update

from shapward_jobs.database.engine import Database, Record
from shapward_jobs.database.schema import DatabaseTime, deliveries, jobs, webhooks

RETRY_DELAYS_SECONDS = (2, 10, 60, 300, 1800, 7200, 18_000, 36_000, 86_400)
"""The delay before each retry. The total is almost two days."""
DELIVERY_TIMEOUT_SECONDS = 15


def enqueue_job_messages(connection: Connection, job_id: str) -> None:
    messages_query = select(
        webhooks.c.id, jobs.c.id, jobs.c.status, jobs.c.finished_at, literal(0), DatabaseTime()
    )
    messages_query = messages_query.join(jobs, jobs.c.tenant == webhooks.c.tenant).where(jobs.c.id == job_id)
    # Lock the webhook rows, so that a concurrent deletion cannot roll back the transaction that ends the job.
    messages_query = messages_query.with_for_update(of=webhooks, read=True, key_share=True)
    connection.execute(insert(deliveries).from_select(deliveries.c.keys(), messages_query))


def claim_due_messages(
    database: Database, max_messages: int, busy_webhook_ids: Sequence[str]
) -> list[Record]:
    """Claim up to `max_messages` due messages for one attempt each, excluding `busy_webhook_ids`.

    A message becomes due again if the outcome of its attempt is not recorded.
    """
    due_query = (
        select(deliveries, webhooks.c.sealed).join(webhooks).where(deliveries.c.due_at <= DatabaseTime())
    )
    claimed_messages = []
    for message in database.fetch_rows(
        due_query.where(webhooks.c.id.not_in(busy_webhook_ids)).order_by("due_at").limit(max_messages)
    ):
        claim_statement = update(deliveries).where(
            _build_message_filter(message), deliveries.c.due_at <= DatabaseTime()
        )
        with database.begin_write(durable=False) as connection:
            if connection.execute(
                claim_statement.values(due_at=DatabaseTime() + 2 * DELIVERY_TIMEOUT_SECONDS)
            ).rowcount:
                claimed_messages.append(message)
    return claimed_messages


def record_delivery_attempt(database: Database, message: Record, outcome: str, *, is_delivered: bool) -> None:
    with database.begin_write(durable=False) as connection:
        connection.execute(
            update(webhooks).where(webhooks.c.id == message.webhook_id).values(last_outcome=outcome)
        )
        if is_delivered or message.attempts >= len(RETRY_DELAYS_SECONDS):
            connection.execute(delete(deliveries).where(_build_message_filter(message)))
        else:
            retry_values = {
                "attempts": message.attempts + 1,
                "due_at": DatabaseTime() + RETRY_DELAYS_SECONDS[message.attempts],
            }
            connection.execute(update(deliveries).where(_build_message_filter(message)).values(retry_values))


def _build_message_filter(message: Record) -> ColumnElement[bool]:
    return and_(deliveries.c.webhook_id == message.webhook_id, deliveries.c.job_id == message.job_id)
