"""Long polling for job completion. Concurrent requests share batched database queries."""

import asyncio
import re
import time
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Query

from shapward_jobs.database.records import StoredJob
from shapward_jobs.database.schema import UNFINISHED_STATUSES

MAX_WAIT_SECONDS = 60
_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 0.015, 0.5


async def wait_until_finished(app: FastAPI, tenant: str, job: StoredJob, timeout_seconds: float) -> None:
    """Wait until `job` ends or is deleted, `timeout_seconds` elapse, or the gateway starts to shut down."""
    deadline = time.monotonic() + timeout_seconds
    while (remaining_seconds := deadline - time.monotonic()) > 0 and not app.state.is_stopping():
        # Each query competes with the workers, so the poll interval grows with the job's age.
        poll_interval = _MIN_POLL_INTERVAL
        while 2 * poll_interval < min((time.time() - job.created_at) / 40, _MAX_POLL_INTERVAL):
            poll_interval *= 2
        # Wake at multiples of the interval, so that concurrent requests are batched into one query.
        await asyncio.sleep(min(poll_interval - time.monotonic() % poll_interval, remaining_seconds))
        row = await app.state.job_loader.load_row((tenant, job.id))
        if not row or row.status not in UNFINISHED_STATUSES:
            return


async def _parse_wait_seconds(
    wait: Annotated[
        float, Query(ge=0, description=f"Seconds to wait for the job to end, capped at {MAX_WAIT_SECONDS}.")
    ] = 0,
    prefer: Annotated[str, Header(description="`wait=30` is equivalent to `?wait=30` (RFC 7240).")] = "",
) -> float:
    prefer_match = re.search(r"\bwait\s*=\s*\"?([0-9]+)", prefer, re.IGNORECASE)
    return min(wait or (float(prefer_match[1]) if prefer_match else 0), MAX_WAIT_SECONDS)


WaitSeconds = Annotated[float, Depends(_parse_wait_seconds)]
