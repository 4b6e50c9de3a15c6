"""Pools of child processes that parse user files under memory and time limits.

Processes are reused, because their imports take longer than a small job.
"""

import json
import logging
import select
import subprocess
import threading
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from anyio import CapacityLimiter, move_on_after, to_thread

from shapward.errors import LimitError, ShapwardError, get_error_class
from shapward_jobs.errors import QuotaError
from shapward_jobs.runtime.processes import (
    describe_exit_status,
    get_memory_mb,
    kill_child,
    start_child,
    write_line,
)
from shapward_jobs.settings import Settings
from shapward_jobs.storage.base import DISK_FULL_ERRNOS, STORE_UNAVAILABLE_ERRNO, StoreError

MAX_CONCURRENT_REQUESTS = 2
"""Concurrent requests per task. Each task has a separate limiter, so uploads never block submissions."""
MAX_IDLE_PROCESSES = 2

MAX_CONCURRENT_EXPLANATIONS = 4
"""Total limit. Each tenant is limited to `MAX_CONCURRENT_REQUESTS`, so one cannot occupy every slot."""
EXPLANATION_TIMEOUT_SECONDS = 60
QUEUE_TIMEOUT_SECONDS = 10

ChildProcess: TypeAlias = "subprocess.Popen[bytes]"

log = logging.getLogger("shapward.gateway")


class SandboxError(Exception):
    """The child process crashed, or raised an exception that is not a `ShapwardError`."""


class Sandbox:
    """RPC client of the sandbox processes. Arguments and return values must be JSON-serializable."""

    def __init__(self, settings: Settings) -> None:
        self._file_pool = _ProcessPool(
            "shapward_gateway.sandbox.file_process",
            settings,
            operation_name="Reading the input",
            timeout_seconds=settings.read_seconds,
            timeout_hint=" (SHAPWARD_READ_SECONDS).",
            max_idle_memory_mb=600,
        )
        self._file_pool.add_idle_process()
        self._explanation_pool = _ProcessPool(
            "shapward_gateway.sandbox.explanation_process",
            settings,
            operation_name="The explanation",
            timeout_seconds=min(settings.read_seconds, EXPLANATION_TIMEOUT_SECONDS),
            timeout_hint=(
                ". Send fewer rows, join features with `groups`, raise `tolerance`, or submit a job."
            ),
            max_idle_memory_mb=2000,
            idle_wait_timeout=0.5,
        )
        self._task_limiters: dict[str, CapacityLimiter] = defaultdict(
            lambda: CapacityLimiter(MAX_CONCURRENT_REQUESTS)
        )
        self._tenant_limiters: dict[str, CapacityLimiter] = defaultdict(
            lambda: CapacityLimiter(MAX_CONCURRENT_REQUESTS)
        )
        self._explanation_limiter = CapacityLimiter(MAX_CONCURRENT_EXPLANATIONS)

    async def run_task(self, task: str, **arguments: Any) -> Any:
        """Call the `FileProcessor` method named `task` with `arguments` in a child process."""
        limiter = self._task_limiters[task]
        return await to_thread.run_sync(self._file_pool.run_task, task, arguments, limiter=limiter)

    async def explain_rows(self, tenant: str, **arguments: Any) -> Any:
        """Call `ExplanationHandler.explain` with `arguments` in a dedicated pool of child processes."""
        async with AsyncExitStack() as stack:
            with move_on_after(QUEUE_TIMEOUT_SECONDS) as timeout_scope:
                await stack.enter_async_context(self._tenant_limiters[tenant])
                await stack.enter_async_context(self._explanation_limiter)
            if timeout_scope.cancelled_caught:
                raise QuotaError(
                    f"Timed out after {QUEUE_TIMEOUT_SECONDS} s waiting for an explanation process.", 1
                )
            return await to_thread.run_sync(self._explanation_pool.run_task, "explain", arguments)


@dataclass
class _ProcessPool:
    """Child processes that run `module`. The most recently used is reused first, for its cached data."""

    module: str
    settings: Settings
    operation_name: str
    timeout_seconds: float
    timeout_hint: str
    max_idle_memory_mb: int
    """A process that uses at least this much memory after a request is replaced."""
    idle_wait_timeout: float = 0
    """How long to wait for a busy process before starting another, which takes several seconds."""
    idle_processes: list[ChildProcess] = field(default_factory=list)
    _busy_count: int = 0
    _condition: threading.Condition = field(default_factory=threading.Condition)

    def add_idle_process(self) -> None:
        self.idle_processes.append(self._start_process())

    def run_task(self, task: str, arguments: dict[str, Any]) -> Any:
        request = json.dumps([task, arguments])
        try:
            response = self._send_request(request)
        except SandboxError:
            # Idle processes may have been killed for unrelated reasons, so retry once in a new process.
            response = self._send_request(request, use_new_process=True)
        if "error" in response:
            raise (get_error_class(response["error"]) or ShapwardError)(response["detail"])
        if "exception" in response:
            if response["errno"] in DISK_FULL_ERRNOS:
                raise OSError(response["errno"], "The disk is full.")
            if response["errno"] == STORE_UNAVAILABLE_ERRNO:
                raise StoreError("reading an input failed")
            log.error("Sandbox task %s raised an exception.\n%s", task, response["trace"])
            raise SandboxError(f"raised {response['exception']}")
        return response["value"]

    def _send_request(self, request: str, *, use_new_process: bool = False) -> dict[str, Any]:
        process = self._acquire_process(use_new_process)
        try:
            write_line(process, request)
            return json.loads(self._read_response(process))
        except BaseException:
            kill_child(process)
            raise
        finally:
            self._release_process(process)

    def _read_response(self, process: ChildProcess) -> bytes:
        assert process.stdout
        deadline, memory_limit_mb = time.monotonic() + self.timeout_seconds, self.settings.memory_limit_mb
        poller = select.poll()
        poller.register(process.stdout, select.POLLIN)
        while not poller.poll(50):
            if get_memory_mb(process.pid) > memory_limit_mb:
                raise LimitError(
                    f"{self.operation_name} exceeded the limit of {memory_limit_mb} MB of memory "
                    "(SHAPWARD_MEMORY_LIMIT_MB)."
                )
            if time.monotonic() > deadline:
                raise LimitError(
                    f"{self.operation_name} exceeded the time limit of {self.timeout_seconds:g} "
                    f"seconds{self.timeout_hint}"
                )
        if not (line := process.stdout.readline()).endswith(b"\n"):
            raise SandboxError(describe_exit_status(process.wait()))
        return line

    def _acquire_process(self, use_new_process: bool) -> ChildProcess:
        with self._condition:
            self._condition.wait_for(
                lambda: self.idle_processes or not self._busy_count, self.idle_wait_timeout
            )
            while self.idle_processes and self.idle_processes[-1].poll() is not None:
                kill_child(self.idle_processes.pop())
            process = (
                self.idle_processes.pop()
                if self.idle_processes and not use_new_process
                else self._start_process()
            )
            self._busy_count += 1
            return process

    def _release_process(self, process: ChildProcess) -> None:
        with self._condition:
            self._busy_count -= 1
            self._condition.notify()
            if (
                process.poll() is None
                and len(self.idle_processes) < MAX_IDLE_PROCESSES
                and get_memory_mb(process.pid) < self.max_idle_memory_mb
            ):
                self.idle_processes.append(process)
                return
            if not self.idle_processes:
                self.add_idle_process()
        kill_child(process)

    def _start_process(self) -> ChildProcess:
        return start_child(self.module, self.settings, stdout=subprocess.PIPE)
