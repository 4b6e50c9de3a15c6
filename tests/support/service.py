"""Run the service as real processes on loopback."""

import os
import re
import secrets
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import psutil
from sqlalchemy import select

import shapward
from shapward_jobs.database.engine import Database
from shapward_jobs.database.schema import get_resource_directory, steps
from shapward_jobs.settings import Settings
from shapward_jobs.storage.factory import open_store
from shapward_jobs.tenants.api_keys import create_key


def wait_until(condition, timeout_seconds=120):
    """Poll `condition()` and return its first truthy value. Fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout_seconds} s"
        time.sleep(0.02)
    return value


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def build_environment(settings):
    """Return this process's environment with its `SHAPWARD_*` variables replaced by `settings`."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SHAPWARD_")}
    # Allow bytecode caching: each service starts five interpreters, which would all recompile their imports.
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    variables["AWS_EC2_METADATA_DISABLED"] = "true"
    return variables | {f"SHAPWARD_{name.upper()}": str(value) for name, value in settings.items()}


def run_command(*arguments, **settings):
    command = [sys.executable, "-m", "shapward_cli", *map(str, arguments)]
    return subprocess.run(command, env=build_environment(settings), capture_output=True, text=True)


class Service:
    """A long-running command such as `shapward serve`. `settings` are passed as environment variables."""

    def __init__(self, directory, *command, variables=None, **settings):
        self.extra_environment = variables or {}
        self.data_dir, self.log_path = (
            settings.get("data_dir", directory / "data"),
            directory / f"{command[0]}.log",
        )
        self.command = [sys.executable, "-m", "shapward_cli", *command]
        self.settings = {"data_dir": self.data_dir, "port": 0, **settings}
        self.database = Database(settings.get("database_url") or f"sqlite:///{self.data_dir}/shapward.db")

    def __enter__(self):
        return self.start_process()

    def __exit__(self, *_):
        self.stop_process()
        self.database.engine.dispose()

    def start_process(self):
        process_environment = build_environment(self.settings) | self.extra_environment
        with self.log_path.open("w") as log_file:
            self.process = psutil.Popen(
                self.command, env=process_environment, stdout=log_file, stderr=log_file
            )
        wait_until(lambda: "worker(s)" in self.log_path.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log_path.read_text()
        if url_match := re.search(r"https?://\S+:(\d+)", self.log_path.read_text()):
            self.url, self.settings["port"] = url_match[0], url_match[1]
        return self

    def stop_process(self, signal_number=signal.SIGTERM):
        if self.process.poll() is None:
            self.process.send_signal(signal_number)
        return self.process.wait(60)

    def find_children(self, argument):
        return [
            child for child in self.process.children(recursive=True) if argument in _get_command_line(child)
        ]

    @cached_property
    def key(self):
        return (self.data_dir / "api-key").read_text().strip()

    @cached_property
    def client(self):
        return shapward.Client(self.url, self.key)

    @cached_property
    def store(self):
        return open_store(Settings(data_dir=self.data_dir, store_url=self.settings.get("store_url")))

    def create_api_key(self, scope="write", tenant=None):
        with self.database.begin_write() as connection:
            return create_key(connection, tenant or secrets.token_hex(4), scope)

    def create_http_client(self, key=None):
        return httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {key or self.key}"}, timeout=120
        )

    def list_running_steps(self, job_id=None):
        running_query = select(steps).where(steps.c.state == "running")
        return self.database.fetch_rows(
            running_query.where(steps.c.job_id == job_id) if job_id else running_query
        )

    def suspend_worker_during_step(self, *conditions):
        """Suspend and return a worker while it holds the lease on a step that matches `conditions`."""
        running_query = select(steps.c.worker).where(steps.c.state == "running", *conditions)

        def try_suspend_worker():
            for (worker_name,) in self.database.fetch_rows(running_query):
                for worker in self.find_children(worker_name):
                    worker.suspend()
                    wait_until(lambda worker=worker: worker.status() == psutil.STATUS_STOPPED)
                    if (worker_name,) in self.database.fetch_rows(running_query):
                        return worker
                    worker.resume()
            return None

        return wait_until(try_suspend_worker)

    def list_stored_files(self, *resource_ids):
        return [
            Path(path).name
            for resource_id in resource_ids
            for path in self.store.list_paths(get_resource_directory(resource_id))
        ]

    def read_stored_files(self):
        """Return the content of every file in the store, keyed by path."""
        content_by_path = {}
        for path in self.store.list_paths(""):
            with suppress(FileNotFoundError):
                content_by_path[path] = self.store.read_bytes(path)
        return content_by_path


def _get_command_line(process):
    with suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []
