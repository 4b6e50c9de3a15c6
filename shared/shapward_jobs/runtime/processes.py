"""Start, initialize and inspect the child processes of the service.

A child reads its settings from standard input, which other users cannot read, and exits when that pipe
closes. The operating system closes the pipe whenever the parent exits, so no child is orphaned.
"""

import json
import os
import queue
import resource
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

import psutil

from shapward_jobs.runtime.logging_config import configure_logging
from shapward_jobs.runtime.temp_directories import set_up_temp_directory
from shapward_jobs.settings import Settings

SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"], "1"
)
RESTART_EXIT_CODE = os.EX_TEMPFAIL
"""The exit code with which a child requests a restart. It does not count as a failed attempt."""


def start_child(
    module_name: str, settings: Settings, *arguments: str, **popen_options: Any
) -> "subprocess.Popen[bytes]":
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", module_name, *arguments],
        stdin=subprocess.PIPE,
        env=os.environ | SINGLE_THREAD_ENVIRONMENT,
        # A separate process group makes Ctrl-C signal only the parent, which stops its children in order.
        # Do not start a new session: Linux autogroup scheduling ignores niceness across sessions.
        process_group=0,
        **popen_options,
    )
    write_line(child, settings.model_dump_json())
    return child


def write_line(child: "subprocess.Popen[bytes]", line: str) -> None:
    assert child.stdin
    # The caller detects separately that the child has exited.
    with suppress(BrokenPipeError):
        child.stdin.write(line.encode() + b"\n")
        child.stdin.flush()


def kill_child(child: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), child:
        child.kill()


def initialize_child_process() -> tuple[Settings, "queue.SimpleQueue[bytes]"]:
    """Initialize this child process. Return the parent's settings and a queue of later stdin lines."""
    line_queue: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read_stdin() -> None:
        # Do not use `sys.stdin`: the interpreter acquires its lock at exit.
        with open(0, "rb", closefd=False) as pipe:
            for line in pipe:
                line_queue.put(line)
        os._exit(0)

    threading.Thread(target=read_stdin, daemon=True).start()
    settings = Settings(**json.loads(line_queue.get()))
    configure_logging(settings.log_level)
    # Library warnings may contain patient values.
    warnings.simplefilter("ignore")
    # Disable core dumps, which would write patient data from memory to a system directory.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    set_up_temp_directory(settings.data_dir)
    return settings, line_queue


def get_memory_mb(pid: int) -> float:
    try:
        return psutil.Process(pid).memory_info().rss / 2**20
    except psutil.NoSuchProcess:
        return 0


def is_suspended(pid: int) -> bool:
    """Return whether process `pid` is stopped. It must be an unreaped child, so its id cannot be reused."""
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def describe_exit_status(returncode: int) -> str:
    if returncode < 0:
        return f"was terminated by signal {-returncode} ({signal.strsignal(-returncode)})"
    return f"exited with code {returncode}"
