"""HTTP transport that retries transient failures and converts problem details to exceptions."""

import ssl
import time
import uuid
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from shapward.errors import OptionError, ServiceError, ShapwardError, get_error_class

T = TypeVar("T")

INITIAL_RETRY_TIMEOUT_SECONDS = 3.0
"""Retry timeout before the first response, when a wrong URL is more likely than a service restart."""

_RETRYABLE_STATUS_CODES = (429, 502, 503, 504)


class Transport:
    def __init__(self, url: str, key: str, retry_timeout: float, verify: Any) -> None:
        if not url.startswith(("http://", "https://")):
            raise OptionError("url must begin with http:// or https://.")
        if not (key.isascii() and key.isprintable()):
            raise OptionError("key must contain only printable ASCII characters. Copy the API key again.")
        self._retry_timeout, self._has_received_response = retry_timeout, False
        if verify is True and url.startswith("https://"):
            # Use the system's CA store, which includes private CAs. httpx defaults to a bundled list.
            verify = ssl.create_default_context()
        self._http_client = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"},
            # The service responds to a large upload only after parsing it.
            timeout=httpx.Timeout(1800, connect=10),
            verify=verify,
            # Ignore HTTP_PROXY for loopback URLs: it would send local data to another host.
            trust_env=urlsplit(url).hostname not in ("127.0.0.1", "::1", "localhost"),
        )

    def close(self) -> None:
        self._http_client.close()

    def request_json(self, method: str, path: str, **request_options: Any) -> Any:
        return self.send_request(method, path, _read_json, **request_options)

    def send_request(
        self, method: str, path: str, read_response: Callable[[httpx.Response], T], **request_options: Any
    ) -> T:
        """Send a request and return `read_response(response)`. Retries reuse one `Idempotency-Key`."""
        request_options["headers"] = {"Idempotency-Key": str(uuid.uuid4())} | request_options.get(
            "headers", {}
        )
        retry_delay, first_failure_time = 0.1, None
        while True:
            try:
                with self._http_client.stream(method, path, **request_options) as response:
                    self._has_received_response = True
                    if response.is_success:
                        return read_response(response)
                    request_error = _convert_response_to_error(response)
                    is_retryable, retry_after = (
                        response.status_code in _RETRYABLE_STATUS_CODES,
                        response.headers.get("Retry-After", ""),
                    )
                    retry_delay = max(retry_delay, int(retry_after) if retry_after.isdigit() else 0)
            except httpx.TransportError as error:
                request_error = ServiceError(
                    f"No response from the service at {self._http_client.base_url}: {error!r}"
                )
                is_retryable = True
            first_failure_time = first_failure_time or time.monotonic()
            retry_timeout = (
                self._retry_timeout
                if self._has_received_response
                else min(self._retry_timeout, INITIAL_RETRY_TIMEOUT_SECONDS)
            )
            if not is_retryable or time.monotonic() + retry_delay - first_failure_time > retry_timeout:
                raise request_error
            time.sleep(retry_delay)
            retry_delay = min(2 * retry_delay, 2)


def convert_problem_to_error(problem: dict[str, Any]) -> ShapwardError:
    """Return the library's exception for an input error in `problem`, and otherwise a `ServiceError`."""
    error_class = get_error_class(problem["type"].removeprefix("urn:shapward:")) or ServiceError
    return error_class(problem["detail"])


def _convert_response_to_error(response: httpx.Response) -> ShapwardError:
    if response.headers.get("Content-Type") == "application/problem+json":
        return convert_problem_to_error(_read_json(response))
    return ServiceError(f"{response.url} returned HTTP {response.status_code} {response.reason_phrase}.")


def _read_json(response: httpx.Response) -> Any:
    try:
        return response.json() if response.read() else None
    except ValueError:
        raise ServiceError(f"{response.url} did not return JSON. Check the service's URL.") from None
