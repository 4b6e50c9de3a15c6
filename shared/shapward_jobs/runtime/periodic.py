"""Periodic background tasks that continue after errors and log each outage once."""

import logging
import threading
from collections.abc import Callable


class OutageLogger:
    """Logs the first failure of each named task, and its next success."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._failing_tasks: set[str] = set()

    def try_task(self, name: str, task: Callable[[], object]) -> bool:
        """Call `task`, and return whether it completed without an exception."""
        try:
            task()
        except Exception as error:
            if name not in self._failing_tasks:
                self._logger.warning("%s failed (%s).", name, type(error).__name__, exc_info=True)
            self._failing_tasks.add(name)
            return False
        if name in self._failing_tasks:
            self._logger.info("%s recovered.", name)
        self._failing_tasks.discard(name)
        return True


class PeriodicTask:
    """Calls `task` immediately, then `interval_seconds` after each call ends, until `stop()` is called.

    A failed call adds `backoff_seconds` to the next interval. `name` identifies the task in log lines.
    """

    def __init__(
        self,
        name: str,
        task: Callable[[], object],
        interval_seconds: float,
        logger: logging.Logger,
        backoff_seconds: float = 0,
    ) -> None:
        self._name, self._task = name, task
        self._interval_seconds, self._backoff_seconds = interval_seconds, backoff_seconds
        self._outage_logger = OutageLogger(logger)
        self._trigger_event, self._is_stopped = threading.Event(), False

    def run_until_stopped(self) -> None:
        while not self._is_stopped:
            is_successful = self._outage_logger.try_task(self._name, self._task)
            self._trigger_event.wait(self._interval_seconds + (0 if is_successful else self._backoff_seconds))
            self._trigger_event.clear()

    def start_thread(self) -> None:
        threading.Thread(target=self.run_until_stopped, name=self._name, daemon=True).start()

    def trigger_run(self) -> None:
        """Skip the remainder of the current interval, or the next interval if a call is in progress."""
        self._trigger_event.set()

    def stop_loop(self) -> None:
        """End the loop. A call in progress is neither interrupted nor waited for."""
        self._is_stopped = True
        self._trigger_event.set()
