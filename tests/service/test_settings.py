"""Parsing and validation of settings, and their reference table in docs/service.md."""

import re
from pathlib import Path

import pytest
import trustme
from kombu.exceptions import OperationalError

from shapward.errors import OptionError, ServiceError
from shapward_jobs.backend import Backend
from shapward_jobs.queue.broker import Broker
from shapward_jobs.settings import Settings
from tests.support.servers import RedisServer, find_free_ports


def test_docs_list_all_settings():
    docs_text = (Path(__file__).parents[2] / "docs/service.md").read_text()
    first_column = re.findall(
        r"^\| (.*?) \|", docs_text.split("## Settings")[1].split("\n## ")[0], re.MULTILINE
    )
    assert set(re.findall(r"`(\w+)`", " ".join(first_column))) == set(map(str.upper, Settings.model_fields))


@pytest.mark.parametrize(
    "url_authority", [*(f"me:se{delimiter}cret@127.0.0.1" for delimiter in "@/?#;["), "me:secret"]
)
@pytest.mark.parametrize("setting_name", ["database_url", "broker_url", "store_url"])
def test_rejects_malformed_credentials_without_exposing_password(setting_name, url_authority):
    with pytest.raises(OptionError, match=setting_name) as error_info:
        Settings.from_flags(**{setting_name: f"scheme://{url_authority}/0"})
    assert "cret" not in str(error_info.value)


@pytest.mark.parametrize(
    "url", ["postgresql://me@/db?host=/run/postgresql", "redis://:a%40b:c@[::1]:6379", "redis+socket:///a:b"]
)
def test_accepts_unusual_urls_and_strips_carriage_return(url):
    assert Settings.from_flags(broker_url=f"{url}\r").broker_url == url


@pytest.fixture
def backend_installer(monkeypatch, tmp_path):
    monkeypatch.setattr("os.umask", lambda _: None)

    def install_backend(**settings):
        backend = Backend(Settings(**{"data_dir": tmp_path, **settings}))
        try:
            backend.initialize_storage(create_initial_key=True)
        finally:
            backend.database.engine.dispose()
        return backend

    return install_backend


def test_data_directory_accepts_special_characters(backend_installer, tmp_path):
    backend_installer(data_dir=(directory := tmp_path / "what? 100%25; größe"))
    assert list(tmp_path.iterdir()) == [directory]
    assert {"shapward.db", "queue.db"} <= {file.name for file in directory.iterdir()}


def test_installs_in_database_with_c_locale(backend_installer, postgres):
    url = postgres.create_url("ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    assert backend_installer(database_url=url).key_file.exists()


def test_reports_missing_create_table_permission(backend_installer, postgres):
    postgres.execute_sql("CREATE ROLE guest LOGIN")
    with pytest.raises(ServiceError, match="permission denied"):
        backend_installer(database_url=postgres.create_url().replace("//test@", "//guest@"))


class RedisWithTls(RedisServer):
    def prepare_command(self):
        certificate_authority, (self.tls_port,) = trustme.CA(), find_free_ports(1)
        certificate_authority.cert_pem.write_to_path(self.directory / "ca.pem")
        certificate_authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            self.directory / "own.pem"
        )
        options = f"--tls-port {self.tls_port} --tls-cert-file own.pem --tls-key-file own.pem"
        return [*super().prepare_command(), *options.split(), "--tls-auth-clients", "no"]


def test_redis_certificate_is_verified():
    with RedisWithTls() as server:
        url, ca_query_string = (
            f"rediss://127.0.0.1:{server.tls_port}/0",
            f"?ssl_ca_certs={server.directory}/ca.pem",
        )
        Broker(Settings(broker_url=url + ca_query_string)).check_connection()
        for unverifiable_url in (url, url.replace("127.0.0.1", "localhost") + ca_query_string):
            with pytest.raises(OperationalError, match="certificate verify failed"):
                Broker(Settings(broker_url=unverifiable_url)).check_connection()
