"""Sends webhook messages, signed according to the Standard Webhooks specification."""

import asyncio
import base64
import hmac
import json
import logging
import ssl
import time
from datetime import UTC, datetime
from functools import cached_property, partial

import httpx
from anyio import to_thread

from shapward.errors import OptionError
from shapward_jobs.backend import Backend
from shapward_jobs.database.engine import Record
from shapward_jobs.settings import Settings
from shapward_jobs.webhooks import outbox
from shapward_jobs.webhooks.repository import SECRET_PREFIX

BATCH_SIZE = 32
"""Messages claimed per batch. Webhooks with deliveries in flight are skipped, to isolate slow receivers."""

log = logging.getLogger("shapward.gateway")


def validate_webhook_url(text: str, settings: Settings) -> httpx.URL:
    """Parse `text` and check its host against `settings.webhook_hosts`.

    httpx both parses and sends, so the validated host is the host that receives the request.
    """
    try:
        url = httpx.URL(text)
        host = f"[{url.host}]" if ":" in url.host else url.host
    except (httpx.InvalidURL, ValueError):
        raise OptionError("url: The value is not a valid URL.") from None
    if url.scheme not in ("http", "https") or url.userinfo or not 0 < (url.port or 1) < 65536:
        raise OptionError("url: Must be an https:// or http:// URL with a valid port and no credentials.")
    port = url.port or (443 if url.scheme == "https" else 80)
    if not {host, f"{host}:{port}"} & set(settings.webhook_hosts):
        raise OptionError(f"url: The host {host!r} is not listed in SHAPWARD_WEBHOOK_HOSTS.")
    return url


class WebhookSender:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._webhook_id_by_task: dict[asyncio.Task[None], str] = {}

    async def send_due_messages(self) -> None:
        """Claim the messages that are due, and start a delivery task for each."""
        busy_webhook_ids = list(set(self._webhook_id_by_task.values()))
        for message in await to_thread.run_sync(
            outbox.claim_due_messages, self._backend.database, BATCH_SIZE, busy_webhook_ids
        ):
            task = asyncio.create_task(self._attempt_delivery(message))
            self._webhook_id_by_task[task] = message.webhook_id
            task.add_done_callback(self._webhook_id_by_task.pop)

    async def _attempt_delivery(self, message: Record) -> None:
        try:
            async with asyncio.timeout(outbox.DELIVERY_TIMEOUT_SECONDS):
                status = await self._post_message(message)
            outcome, is_delivered = f"HTTP {status}", httpx.codes.is_success(status)
        except OptionError:
            outcome, is_delivered = "The host is no longer listed", False
        except Exception as error:
            outcome, is_delivered = type(error).__name__, False
        if not is_delivered:
            fields = {"webhook_id": message.webhook_id, "job_id": message.job_id, "outcome": outcome}
            log.warning("A webhook delivery failed.", extra={"fields": fields})
        await to_thread.run_sync(
            partial(
                outbox.record_delivery_attempt,
                self._backend.database,
                message,
                outcome,
                is_delivered=is_delivered,
            )
        )

    async def _post_message(self, message: Record) -> int:
        webhook = await to_thread.run_sync(
            self._backend.record_cipher.decrypt_value, message.webhook_id, message.sealed
        )
        url = validate_webhook_url(webhook["url"], self._backend.settings)
        body = json.dumps(
            {
                "type": f"job.{message.status}",
                "timestamp": datetime.fromtimestamp(message.ended_at, UTC).isoformat(),
                "data": {"id": message.job_id, "status": message.status},
            }
        )
        message_id, timestamp = (
            f"msg_{message.job_id.removeprefix('job_')}{message.webhook_id[-8:]}",
            str(int(time.time())),
        )
        secret = base64.b64decode(webhook["secret"].removeprefix(SECRET_PREFIX))
        signature = base64.b64encode(
            hmac.digest(secret, f"{message_id}.{timestamp}.{body}".encode(), "sha256")
        ).decode()
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{signature}",
        }
        # Proxies and redirects could reach an unlisted host, so both are disabled. The body is not read.
        async with (
            httpx.AsyncClient(
                verify=self._ssl_context, trust_env=False, follow_redirects=False, timeout=None
            ) as http_client,
            http_client.stream("POST", url, content=body, headers=headers) as response,
        ):
            return response.status_code

    @cached_property
    def _ssl_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()
