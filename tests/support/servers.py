"""Real Redis, PostgreSQL and S3 servers on loopback, each with its files in a temporary directory."""

import itertools
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import SkipTest
from urllib.parse import quote

import psycopg
import redis

from shapward_jobs.storage.s3 import S3Store
from tests.support.service import wait_until


def find_free_ports(port_count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(port_count)]
        return [listener.getsockname()[1] for listener in listeners]


def find_executable(name, *extra_directories):
    """Find executable `name` in PATH, `.ci/run`'s install directory or `extra_directories`."""
    search_directories = [
        os.environ["PATH"],
        Path(__file__).parents[2] / ".tools/servers/bin",
        *extra_directories,
    ]
    if not (executable_path := shutil.which(name, path=os.pathsep.join(map(str, search_directories)))):
        # Do not use the conftest's skip helper: the benchmarks start these servers without pytest.
        raise (FileNotFoundError if os.environ.get("CI") else SkipTest)(f"needs {name}")
    return executable_path


def find_initdb():
    """Return the resolved path of `initdb`. The other PostgreSQL executables are in the same directory."""
    return Path(find_executable("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).resolve()


def build_seaweedfs_socket_flags():
    """Return flags that assign free ports and socket files to SeaweedFS. The caller sets the S3 port."""
    flag_names = ["s3.port.grpc"]
    flag_names += [
        f"{component}.port{suffix}" for component in ("master", "volume", "filer") for suffix in ("", ".grpc")
    ]
    ports = zip(flag_names, find_free_ports(len(flag_names)), strict=True)
    return [
        "-s3.localSocket=s3.sock",
        "-filer.localSocket=filer.sock",
        *(f"-{flag_name}={port}" for flag_name, port in ports),
    ]


class Server:
    """A server process. `stop_process` simulates a crash; `start_process` reuses the port and files."""

    user, environment, stop_signal = None, None, signal.SIGKILL

    def __enter__(self):
        self.directory, (self.port,) = Path(tempfile.mkdtemp()), find_free_ports(1)
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.directory, ignore_errors=True)
            if self.user:
                shutil.chown(self.directory, self.user)
            self.command = self.prepare_command()
            self.launch_process()
            stack.callback(self.stop_process)
            self.wait_until_ready()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def spawn_process(self, command):
        with (self.directory / "log").open("a") as log_file:
            return subprocess.Popen(
                command,
                user=self.user,
                env=self.environment,
                cwd=self.directory,
                stdout=log_file,
                stderr=log_file,
            )

    def launch_process(self):
        self.process = self.spawn_process(self.command)

    def wait_until_ready(self):
        def is_ready():
            assert self.process.poll() is None, (self.directory / "log").read_text()
            with suppress(OSError, redis.ConnectionError, psycopg.OperationalError):
                self.check_connection()
                return True

        wait_until(is_ready)

    def start_process(self):
        self.launch_process()
        self.wait_until_ready()

    def stop_process(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()
        # SeaweedFS creates these socket files regardless of its options.
        for component, port in re.findall(r"-(\w+)\.port\.grpc=(\d+)", " ".join(map(str, self.command))):
            Path(f"/tmp/seaweedfs-{component}-grpc-{port}.sock").unlink(missing_ok=True)


class RedisServer(Server):
    def prepare_command(self):
        self._database_numbers = itertools.count()
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--databases", "256"]
        return [find_executable("redis-server"), *options]

    def check_connection(self):
        with redis.Redis("127.0.0.1", self.port) as client:
            client.ping()

    def create_url(self):
        return f"redis://127.0.0.1:{self.port}/{next(self._database_numbers)}"


class PostgresServer(Server):
    """A PostgreSQL server with its data in `directory / "data"`."""

    # PostgreSQL cannot run as root.
    user, stop_signal = "postgres" if os.geteuid() == 0 else None, signal.SIGQUIT

    def prepare_command(self):
        assert (
            self.spawn_process(
                [find_initdb(), "-A", "trust", "-U", "test", "-E", "UTF8", "-N", "data"]
            ).wait()
            == 0
        )
        options = ["-D", "data", "-F", "-h", "127.0.0.1", "-k", "", "-p", str(self.port)]
        return [find_initdb().with_name("postgres"), *options]

    def check_connection(self):
        self.execute_sql("SELECT 1")

    def create_url(self, options=""):
        name = f"test_{secrets.token_hex(4)}"
        self.execute_sql(f"CREATE DATABASE {name} {options}")
        return self._build_url(name)

    def _build_url(self, database):
        return f"postgresql://test@127.0.0.1:{self.port}/{database}"

    def execute_sql(self, statement):
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(statement)


class S3Server(Server):
    """A SeaweedFS server. Each URL includes the endpoint and credentials, so botocore does no discovery."""

    SECRET = "a/secret+for@tests"

    def prepare_command(self):
        admin_identity = {
            "name": "test",
            "credentials": [{"accessKey": "test", "secretKey": self.SECRET}],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        restricted_identity = {
            "name": "modest",
            "credentials": [{"accessKey": "modest", "secretKey": self.SECRET}],
            "actions": ["Read:shapward", "Write:shapward", "List:shapward"],
        }
        (self.directory / "s3.json").write_text(
            json.dumps({"identities": [admin_identity, restricted_identity]})
        )
        options = {
            "s3.port": self.port,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "s3.ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 100,
            "dir": ".",
            "s3.config": "s3.json",
            "s3.port.iceberg": 0,
        }
        flags = (f"-{name}={value}" for name, value in options.items())
        return [find_executable("weed"), "server", "-s3", *flags, *build_seaweedfs_socket_flags()]

    def check_connection(self):
        socket.create_connection(("127.0.0.1", self.port)).close()
        store = S3Store(self.create_url())
        store.initialize_store()
        store.check_available()

    def create_url(self, secret=SECRET):
        location = f"shapward/{secrets.token_hex(4)}?endpoint=http://127.0.0.1:{self.port}&region=us-east-1"
        return f"s3://test:{quote(secret, safe='')}@{location}"
