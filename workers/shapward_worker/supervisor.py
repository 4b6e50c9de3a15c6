"""Restart child processes and enforce their limits. Blocking server calls run in the reconciler."""

import logging
import secrets
import socket
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from shapward_jobs.backend import Backend
from shapward_jobs.runtime.processes import (
    RESTART_EXIT_CODE,
    describe_exit_status,
    get_memory_mb,
    is_suspended,
    kill_child,
    start_child,
)
from shapward_jobs.store_consistency import check_store_matches_database
from shapward_worker.reconciler import Reconciler

POLL_INTERVAL_SECONDS = 0.1
MIN_RESTART_INTERVAL_SECONDS = 2.0
"""The minimum time between two starts of a child, which throttles crash loops."""
RELEASE_TIMEOUT_SECONDS = 5.0
"""The timeout for releasing leases at shutdown. Leases that are not released expire."""

logger = logging.getLogger("shapward.supervisor")


@dataclass
class _ChildProcess:
    role: str
    name: str = ""
    process: "subprocess.Popen[bytes] | None" = None
    started_at: float = -MIN_RESTART_INTERVAL_SECONDS
    suspended_poll_count: int = 0


class Supervisor:
    """Runs `n_workers` worker processes, and a gateway process if `listener` is not None."""

    def __init__(self, backend: Backend, n_workers: int, listener: socket.socket | None = None) -> None:
        check_store_matches_database(backend)
        self._settings, self._listener = backend.settings, listener
        self._gateways = [_ChildProcess("gateway")] if listener else []
        self._workers = [_ChildProcess("worker") for _ in range(n_workers)]
        self._pending_restarts: set[str] = set()
        self._reconciler = Reconciler(backend, self)

    def run_until_stopped(self, stop_event: threading.Event) -> None:
        reconciler_thread = threading.Thread(target=self._reconciler.run_until_stopped, daemon=True)
        reconciler_thread.start()
        try:
            while not stop_event.is_set():
                for child in self._gateways + self._workers:
                    self._supervise_child(child)
                time.sleep(POLL_INTERVAL_SECONDS)
        finally:
            stop_event.set()
            self._stop_children()
            self._reconciler.stop_loop()
            reconciler_thread.join(RELEASE_TIMEOUT_SECONDS)

    def get_worker_names(self) -> set[str]:
        return {child.name for child in self._workers if child.process}

    def request_restart(self, worker_name: str) -> None:
        self._pending_restarts.add(worker_name)

    def _start_process(self, child: _ChildProcess) -> "subprocess.Popen[bytes]":
        if self._listener and child.role == "gateway":
            file_descriptor = self._listener.fileno()
            return start_child(
                "shapward_gateway", self._settings, str(file_descriptor), pass_fds=[file_descriptor]
            )
        return start_child("shapward_worker", self._settings, child.name)

    def _supervise_child(self, child: _ChildProcess) -> None:
        if child.name in self._pending_restarts:
            logger.warning("Restarting %s: its step exceeded the lease or step timeout.", child.name)
            self._pending_restarts.discard(child.name)
            self._kill_process(child, None)
        elif child.process and child.process.poll() == RESTART_EXIT_CODE:
            self._kill_process(child, None)
        elif failure_reason := self._detect_failure(child):
            logger.warning("Restarting %s: %s.", child.name, failure_reason)
            self._kill_process(child, failure_reason)
        if not child.process and time.monotonic() - child.started_at >= MIN_RESTART_INTERVAL_SECONDS:
            child.name = f"{child.role}-{secrets.token_hex(6)}@{socket.gethostname()}"
            child.process, child.started_at = self._start_process(child), time.monotonic()

    def _detect_failure(self, child: _ChildProcess) -> str | None:
        if not child.process:
            return None
        if (returncode := child.process.poll()) is not None:
            return f"the {child.role} {describe_exit_status(returncode)}"
        # A process that is suspended between steps holds no lease, but it may hold a database lock.
        child.suspended_poll_count = child.suspended_poll_count + 1 if is_suspended(child.process.pid) else 0
        if child.suspended_poll_count * POLL_INTERVAL_SECONDS > self._settings.lease_seconds:
            return f"the {child.role} was suspended for longer than SHAPWARD_LEASE_SECONDS"
        memory_limit_mb = self._settings.memory_limit_mb
        if child.role == "worker" and get_memory_mb(child.process.pid) > memory_limit_mb:
            return f"the worker exceeded the memory limit of {memory_limit_mb} MB (SHAPWARD_MEMORY_LIMIT_MB)"
        return None

    def _kill_process(self, child: _ChildProcess, failure_reason: str | None) -> None:
        if child.process:
            kill_child(child.process)
            child.process = None
            self._reconciler.record_worker_exit(child.name, failure_reason)

    def _stop_children(self) -> None:
        """Kill the workers immediately, and give the gateway `shutdown_seconds` to finish its requests."""
        if self._listener:
            # New connections are then refused instead of hanging, so a load balancer tries another gateway.
            self._listener.close()
        for child in self._workers:
            self._kill_process(child, None)
        for child in self._gateways:
            if child.process:
                child.process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.process.wait(self._settings.shutdown_seconds)
            self._kill_process(child, None)
