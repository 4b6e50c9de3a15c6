"""HTTPS with certificates from a test certificate authority, and trusted proxies."""

import ssl
import subprocess
import sys

import httpx
import pytest
import trustme
from sqlalchemy import select

import shapward
from shapward_jobs.database.schema import audit
from shapward_jobs.settings import Settings
from tests.support.service import Service, build_environment


@pytest.fixture
def certificate_authority(tmp_path):
    root_ca = trustme.CA()
    server_certificate = root_ca.issue_cert("127.0.0.1")
    root_ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    server_certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    server_certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    return root_ca


def build_tls_flags(directory, key_file_name="key.pem"):
    return ["--tls-cert", str(directory / "cert.pem"), "--tls-key", str(directory / key_file_name)]


def test_gateway_accepts_only_tls(tmp_path, certificate_authority, sample_inputs, monkeypatch):
    with Service(tmp_path, "gateway", *build_tls_flags(tmp_path)) as service:
        with pytest.raises(shapward.ServiceError, match="CERTIFICATE_VERIFY_FAILED"):
            shapward.Client(service.url, service.key, patience=0).upload_dataset(sample_inputs.csv)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{service.url.replace('https', 'http')}/healthz")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert service.client.upload_dataset(sample_inputs.csv)["rows"] == 300
        assert "max-age" in httpx.get(service.url).headers["Strict-Transport-Security"]


def test_client_certificates_can_be_required(tmp_path, certificate_authority):
    with Service(
        tmp_path, "gateway", *build_tls_flags(tmp_path), tls_client_ca=tmp_path / "ca.pem"
    ) as service:
        ssl_context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{service.url}/healthz", verify=ssl_context, timeout=60)
        certificate_authority.issue_cert("ward.example").configure_cert(ssl_context)
        assert list(shapward.Client(service.url, service.key, verify=ssl_context).list("jobs")) == []


@pytest.mark.parametrize("key_file_name", ["ca.pem", "absent.pem"])
def test_invalid_tls_files_prevent_startup(tmp_path, certificate_authority, key_file_name):
    command = [sys.executable, "-m", "shapward_cli", "gateway", *build_tls_flags(tmp_path, key_file_name)]
    settings = {"data_dir": tmp_path / "data", "port": 0}
    process = subprocess.run(
        command, env=build_environment(settings), capture_output=True, text=True, timeout=120
    )
    assert (process.returncode, "TLS files cannot be used" in process.stderr) == (1, True)


def test_trusted_proxy_sets_client_address(tmp_path):
    with (
        Service(tmp_path, "gateway", trusted_proxies="127.0.0.0/8") as service,
        service.create_http_client() as http,
    ):
        http.get("/v1/usage", headers={"X-Forwarded-For": "192.0.2.7"})
        (entry,) = service.database.fetch_rows(select(audit).where(audit.c.action == "get_usage"))
    assert entry.address == "192.0.2.7"


@pytest.mark.parametrize("setting_text", ['["10.0.0.1", "10.1.0.5/24"]', "10.0.0.1, 10.1.0.0/24"])
def test_trusted_proxies_accept_json_and_comma_separated_text(setting_text):
    assert Settings.from_flags(trusted_proxies=setting_text).trusted_proxies == ["10.0.0.1/32", "10.1.0.0/24"]


def test_rejects_invalid_proxy_and_misspelt_variable(monkeypatch):
    with pytest.raises(shapward.OptionError, match="trusted_proxies"):
        Settings.from_flags(trusted_proxies="proxy.example")
    monkeypatch.setenv("SHAPWARD_TLS_CERTS", "cert.pem")
    with pytest.raises(shapward.OptionError, match=r"Did you mean SHAPWARD_TLS_CERT\?"):
        Settings.from_flags()
