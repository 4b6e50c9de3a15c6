"""The service settings. Each can also be set with a `SHAPWARD_*` environment variable."""

import json
import os
import re
from difflib import get_close_matches
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from shapward.errors import OptionError

LOOPBACK_HOSTS = ("127.0.0.1", "::1", "localhost")


class TenantLimits(BaseModel):
    """Per-tenant quotas."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_requests_per_minute: int = Field(30_000, ge=1)
    max_queued_jobs: int = Field(1000, ge=1)
    max_storage_mb: int = Field(1 << 20, ge=1)


class Settings(BaseSettings, TenantLimits):
    model_config = SettingsConfigDict(
        env_prefix="SHAPWARD_", env_ignore_empty=True, frozen=True, str_strip_whitespace=True
    )

    data_dir: Path = Path("shapward-data")
    database_url: str | None = Field(None, repr=False)
    broker_url: str | None = Field(None, repr=False)
    store_url: str | None = Field(None, repr=False)

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int | None = Field(None, ge=0)
    log_level: Literal["INFO", "WARNING", "ERROR"] = "INFO"

    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    trusted_proxies: Annotated[list[str], NoDecode] = []

    oidc_issuer: str | None = None
    oidc_audience: str | None = None
    oidc_scope_prefix: str = "shapward:"
    oidc_tenant_claim: str = "tenant"
    oidc_tenant: str | None = None

    webhook_hosts: Annotated[list[str], NoDecode] = []
    retention_days: float | None = Field(None, gt=0)
    tenant_limits: dict[str, dict[str, int]] = {}

    max_upload_mb: int = Field(8192, ge=1)
    memory_limit_mb: int = Field(8192, ge=1)
    read_seconds: float = Field(900, gt=0)
    step_seconds: float = Field(1800, gt=0)
    lease_seconds: float = Field(15, ge=1)
    shutdown_seconds: float = Field(25, ge=0)

    @field_validator("data_dir", "tls_cert", "tls_key", "tls_client_ca")
    @classmethod
    def _make_path_absolute(cls, path: Path | None) -> Path | None:
        # Do not resolve symbolic links: certificate renewal often changes a link's target.
        return path and path.expanduser().absolute()

    @field_validator("database_url", "broker_url", "store_url")
    @classmethod
    def _validate_url_syntax(cls, url: str | None) -> str | None:
        """Reject a `url` in which part of the password would be parsed as the host, resolved and logged."""
        if url and "://" in url and not url.startswith(("sqlite:", "file:")):
            userinfo, _, host_and_path = url.partition("://")[2].rpartition("@")
            if set(userinfo) & set("@/?#;[]"):
                raise ValueError("percent-encode @ / ? # ; [ and ] in names and passwords, such as %40 for @")
            if not re.match(r"(\[.*?\]|[^:/?]*)(:\d*)?([/?]|$)", host_and_path):
                raise ValueError("expected the format SCHEME://NAME:PASSWORD@HOST:PORT/PATH")
        return url

    @field_validator("trusted_proxies", "webhook_hosts", mode="before")
    @classmethod
    def _parse_list(cls, value: Any) -> Any:
        if isinstance(value, str):
            return (
                json.loads(value.lower())
                if value.startswith('["')
                else value.lower().replace(",", " ").split()
            )
        return value

    @field_validator("log_level", mode="before")
    @classmethod
    def _normalize_log_level(cls, log_level: Any) -> str:
        return str(log_level).upper()

    @field_validator("trusted_proxies")
    @classmethod
    def _normalize_proxy_networks(cls, proxies: list[str]) -> list[str]:
        return [str(ip_network(proxy, strict=False)) for proxy in proxies]

    @field_validator("webhook_hosts")
    @classmethod
    def _validate_webhook_hosts(cls, hosts: list[str]) -> list[str]:
        if any(character in host for host in hosts for character in '/@*"'):
            raise ValueError("expected a comma-separated list of HOST or HOST:PORT")
        return hosts

    @field_validator("tenant_limits")
    @classmethod
    def _validate_tenant_limits(
        cls, limits_by_tenant: dict[str, dict[str, int]]
    ) -> dict[str, dict[str, int]]:
        for limits in limits_by_tenant.values():
            TenantLimits(**limits)
        return limits_by_tenant

    @model_validator(mode="after")
    def _validate_dependent_settings(self) -> Self:
        if (self.tls_key or self.tls_client_ca) and not self.tls_cert:
            raise ValueError("tls_key and tls_client_ca require tls_cert")
        if bool(self.oidc_issuer) != bool(self.oidc_audience):
            raise ValueError("oidc_issuer and oidc_audience must be set together")
        if self.oidc_issuer and not is_secure_url(self.oidc_issuer):
            raise ValueError("oidc_issuer must be an https:// URL")
        return self

    @classmethod
    def from_flags(cls, **flags: Any) -> Self:
        """Build settings from `flags`, then environment variables, then defaults. None flags are ignored."""
        _reject_misspelled_variables(set(cls.model_fields))
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            error_messages = (
                ": ".join([*map(str, error_detail["loc"]), error_detail["msg"]])
                for error_detail in error.errors()
            )
            raise OptionError("; ".join(error_messages).replace("Value error, ", "")) from None
        except SettingsError:
            raise OptionError(
                'tenant_limits must be JSON, such as {"lab": {"max_queued_jobs": 9}}.'
            ) from None

    def get_tenant_limits(self, tenant: str) -> TenantLimits:
        return self.model_copy(update=overrides) if (overrides := self.tenant_limits.get(tenant)) else self


def _reject_misspelled_variables(setting_names: set[str]) -> None:
    """Raise OptionError if a `SHAPWARD_*` variable closely resembles one of `setting_names`.

    A misspelled retention period or TLS file would otherwise be treated as unset. Dissimilar variables are
    ignored, because other programs may define them.
    """
    for variable in os.environ:
        name = variable.lower().removeprefix("shapward_")
        is_unknown = name != variable.lower() and name not in setting_names
        if is_unknown and (close_matches := get_close_matches(name, setting_names, 1, 0.9)):
            raise OptionError(
                f"Unknown setting {variable}. Did you mean SHAPWARD_{close_matches[0].upper()}?"
            )


def is_secure_url(url: str) -> bool:
    parsed_url = urlsplit(url)
    return parsed_url.scheme == "https" or (
        parsed_url.scheme == "http" and parsed_url.hostname in LOOPBACK_HOSTS
    )
