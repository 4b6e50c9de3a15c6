"""Run the docker-compose.yml and Dockerfile configuration as local processes, without container images."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import psycopg
import pytest
import redis

import shapward
from shapward_jobs.storage.base import StoreError
from shapward_jobs.storage.s3 import S3Store
from tests.service.conftest import assert_results_equal
from tests.support.servers import (
    PostgresServer,
    Server,
    build_seaweedfs_socket_flags,
    find_executable,
    find_free_ports,
    find_initdb,
)
from tests.support.service import build_environment

REPOSITORY_ROOT = Path(__file__).parents[2]
DOCKERFILE = (REPOSITORY_ROOT / "Dockerfile").read_text()
PASSWORDS = {f"{server}_PASSWORD": secrets.token_hex(16) for server in ("POSTGRES", "REDIS", "S3")}
PORTS = {"postgres": 5432, "redis": 6379, "s3": 8333, "gateway": 8000}


def resolve_compose_config(directory, passwords):
    """Run `docker-compose config` on a copy in `directory`, so that the repository's .env is not loaded."""
    shutil.copy(REPOSITORY_ROOT / "docker-compose.yml", directory)
    command = [find_executable("docker-compose"), "config", "--format", "json"]
    return subprocess.run(command, cwd=directory, env=passwords, capture_output=True, text=True)


@pytest.fixture(scope="module")
def compose_services(tmp_path_factory):
    process = resolve_compose_config(tmp_path_factory.mktemp("compose"), PASSWORDS)
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)["services"]


@pytest.mark.parametrize("missing_variable", PASSWORDS)
def test_passwords_have_no_default(missing_variable, tmp_path):
    process = resolve_compose_config(tmp_path, PASSWORDS | {missing_variable: ""})
    assert (process.returncode != 0, missing_variable in process.stderr) == (True, True)


def test_only_gateway_is_exposed_and_state_is_on_volumes(compose_services):
    assert [name for name, service in compose_services.items() if "ports" in service] == ["gateway"]
    assert [name for name, service in compose_services.items() if "outside" in service["networks"]] == [
        "gateway"
    ]
    assert compose_services["gateway"]["ports"][0]["host_ip"] == "127.0.0.1"
    assert [name for name, service in compose_services.items() if "volumes" not in service] == ["redis"]
    assert re.search(r"^USER [1-9]\d*:[1-9]\d*$", DOCKERFILE, re.MULTILINE)


class Container(Server):
    """A Compose service's command, environment and health check, run with local addresses and directories."""

    def __init__(self, name, service, ports):
        self.name, self.service, self.ports = name, service, ports
        if name == "postgres":
            self.user, self.stop_signal = PostgresServer.user, PostgresServer.stop_signal

    def localize_config_value(self, text):
        text = re.sub(rf"\b({'|'.join(PORTS)})(?=:\d{{4}}\b)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"\b\d{4}\b", lambda port: str(self.ports.get(int(port[0]), port[0])), text)
        return text.replace("/data", str(self.directory))

    def prepare_command(self):
        variables, command = (
            self.service["environment"],
            [*map(self.localize_config_value, self.service["command"])],
        )
        if "build" in self.service:
            variables = dict(re.findall(r"^ENV (?!PATH)(\w+)=(.*)$", DOCKERFILE, re.MULTILINE)) | variables
            command = json.loads(re.search(r"^ENTRYPOINT (.*)$", DOCKERFILE, re.MULTILINE)[1]) + command
        path = os.pathsep.join(
            map(str, [Path(sys.executable).parent, find_initdb().parent, os.environ["PATH"]])
        )
        self.environment = build_environment({"workers": 1}) | {"PATH": path, "no_proxy": "", "NO_PROXY": ""}
        # Simulate a host with an HTTP proxy configured. The proxy port is closed.
        self.environment |= dict.fromkeys(
            ["http_proxy", "HTTP_PROXY"], f"http://127.0.0.1:{find_free_ports(1)[0]}"
        )
        self.environment |= {name: self.localize_config_value(value) for name, value in variables.items()}
        if self.name == "postgres":
            self.initialize_database(variables)
            return [*command, "-D", "data", "-h", "127.0.0.1", "-k", ""]
        if self.name == "s3":
            return [find_executable("weed"), *command, *build_seaweedfs_socket_flags()]
        return [*command, "--bind", "127.0.0.1"] if self.name == "redis" else command

    def initialize_database(self, variables):
        """Create the cluster and database, as the PostgreSQL image's entry point does on first start."""
        (self.directory / "password").write_text(variables["POSTGRES_PASSWORD"])
        options = ["-U", variables["POSTGRES_USER"], "-A", "scram-sha-256", "--pwfile", "password"]
        assert self.spawn_process(["initdb", *options, "-E", "UTF8", "-N", "data"]).wait() == 0
        create_database_command = (
            f"echo CREATE DATABASE {variables['POSTGRES_DB']} | postgres --single -D data postgres"
        )
        assert self.spawn_process(["sh", "-c", create_database_command]).wait() == 0

    def is_healthy(self):
        check_type, *command = map(self.localize_config_value, self.service["healthcheck"]["test"])
        process = subprocess.run(
            command, shell=check_type == "CMD-SHELL", env=self.environment, capture_output=True
        )
        return process.returncode == 0

    def check_connection(self):
        if not self.is_healthy():
            raise ConnectionError


def get_kernel_cache_mtimes(worker):
    return {file: file.stat().st_mtime_ns for file in (worker.directory / "cache").rglob("*.nb[ic]")}


def test_compose_commands_start_working_service(compose_services, sample_inputs):
    ports = dict(zip(PORTS.values(), find_free_ports(len(PORTS)), strict=True))
    with ExitStack() as exit_stack:
        *_, broker, _, gateway, worker = (
            exit_stack.enter_context(Container(name, compose_services[name], ports))
            for name in [*PORTS, "worker"]
        )
        client = shapward.Client(
            f"http://127.0.0.1:{ports[8000]}", (gateway.directory / "api-key").read_text()
        )
        expected = shapward.shapley(sample_inputs.model, sample_inputs.csv)
        assert_results_equal(client.shapley(sample_inputs.model, sample_inputs.csv), expected)
        assert (kernel_mtimes := get_kernel_cache_mtimes(worker))
        worker.stop_process()
        worker.start_process()
        assert_results_equal(client.shapley(sample_inputs.model, sample_inputs.csv), expected)
        assert get_kernel_cache_mtimes(worker) == kernel_mtimes

        def build_url_with_wrong_password(setting):
            return re.sub("|".join(PASSWORDS.values()), "mistaken", worker.environment[f"SHAPWARD_{setting}"])

        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(build_url_with_wrong_password("DATABASE_URL"))
        with pytest.raises(redis.AuthenticationError):
            redis.Redis.from_url(build_url_with_wrong_password("BROKER_URL")).ping()
        with pytest.raises(StoreError, match="Signature"):
            S3Store(build_url_with_wrong_password("STORE_URL")).check_available()
        unsigned_response = httpx.get(f"http://127.0.0.1:{ports[8333]}/shapward/format", trust_env=False)
        assert unsigned_response.status_code == 403

        broker.stop_process()
        assert not broker.is_healthy()
        assert not gateway.is_healthy()
