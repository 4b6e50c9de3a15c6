"""Runs coroutine functions periodically on the gateway's event loop."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from shapward_jobs.runtime.periodic import PeriodicTask

log = logging.getLogger("shapward.gateway")


def start_periodic_task(
    name: str, coroutine_function: Callable[[], Coroutine[Any, Any, object]], interval_seconds: float
) -> PeriodicTask:
    """Start a task from the running event loop. The caller must stop it before the loop closes."""
    loop = asyncio.get_running_loop()

    def run_on_event_loop() -> None:
        # At shutdown the loop cancels a coroutine that is still running, which is not a failure.
        with suppress(CancelledError):
            asyncio.run_coroutine_threadsafe(coroutine_function(), loop).result()

    task = PeriodicTask(name, run_on_event_loop, interval_seconds, log)
    task.start_thread()
    return task
