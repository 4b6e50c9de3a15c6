"""Per-tenant token bucket with a capacity of one minute's requests. Gateways do not share its state."""

import math
import time

from shapward_jobs.errors import QuotaError
from shapward_jobs.settings import Settings


class RateLimiter:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._bucket_full_at: dict[str, float] = {}

    def consume_token(self, tenant: str) -> None:
        limit, now = self._settings.get_tenant_limits(tenant).max_requests_per_minute, time.monotonic()
        refill_seconds = max(self._bucket_full_at.get(tenant, now) - now, 0) + 60 / limit
        if refill_seconds > 60:
            raise QuotaError(
                f"The tenant exceeded its limit of {limit:,} requests per minute.",
                math.ceil(refill_seconds - 60),
            )
        self._bucket_full_at[tenant] = now + refill_seconds
