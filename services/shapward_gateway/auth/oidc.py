"""Verifies access tokens from the configured OpenID Connect issuer."""

import logging
import ssl
import time
from typing import Any, NamedTuple

import httpx
import jwt
from anyio import CapacityLimiter, to_thread
from fastapi import HTTPException

from shapward_jobs.settings import Settings, is_secure_url
from shapward_jobs.tenants.api_keys import SCOPES, Scope, is_valid_name

ALGORITHMS = ["EdDSA", *(family + bits for family in ("RS", "PS", "ES") for bits in ("256", "384", "512"))]
"""Asymmetric algorithms only: a public key must never be accepted as an HMAC secret."""
SCOPE_CLAIMS = ("scope", "scp", "roles")
CLOCK_SKEW_SECONDS = 5
_FETCH_TIMEOUT_SECONDS = 5
_RETRY_DELAY_SECONDS = 2

log = logging.getLogger("shapward.gateway")


class TokenError(Exception):
    pass


class TokenClaims(NamedTuple):
    subject: str
    tenant: str
    scope: Scope | None


class TokenVerifier:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._jwk_client = _DiscoveryJwkClient(str(settings.oidc_issuer))
        # A separate thread limit, so that an unresponsive issuer does not block other requests.
        self._thread_limiter = CapacityLimiter(8)

    async def verify_token(self, token: str) -> TokenClaims:
        settings = self._settings
        claims = await to_thread.run_sync(self._decode_token, token, limiter=self._thread_limiter)
        tenant = settings.oidc_tenant or claims.get(settings.oidc_tenant_claim)
        if not is_valid_name(tenant):
            raise TokenError(f"the claim {settings.oidc_tenant_claim!r} is not a valid tenant name")
        if not (0 < len(subject := claims["sub"]) <= 255 and subject.isprintable()):
            raise TokenError("the subject claim 'sub' must be 1 to 255 printable characters")
        claimed_scopes = [
            scope_name
            for claim_name in SCOPE_CLAIMS
            for scope_name in _split_scope_claim(claims.get(claim_name))
        ]
        scopes = [scope for scope in SCOPES if settings.oidc_scope_prefix + scope in claimed_scopes]
        return TokenClaims(subject, str(tenant), scopes[-1] if scopes else None)

    def _decode_token(self, token: str) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in ALGORITHMS:
                raise TokenError("the header 'alg' is not a supported public-key algorithm")
            return jwt.decode(
                token,
                self._jwk_client.get_signing_key(header.get("kid", "")),
                ALGORITHMS,
                issuer=self._settings.oidc_issuer,
                audience=self._settings.oidc_audience,
                leeway=CLOCK_SKEW_SECONDS,
                options={"require": ["exp", "iss", "aud", "sub"]},
            )
        except jwt.PyJWTError as error:
            raise TokenError(str(error).rstrip(".")) from None


class _DiscoveryJwkClient(jwt.PyJWKClient):
    """Fetches the issuer's public keys on first use, from the `jwks_uri` of its discovery document."""

    def __init__(self, issuer: str) -> None:
        self._ssl_context = ssl.create_default_context()
        self._discovery_url = f"{issuer.rstrip('/')}/.well-known/openid-configuration"
        self._next_retry_time = 0.0
        super().__init__(
            issuer, timeout=_FETCH_TIMEOUT_SECONDS, ssl_context=self._ssl_context, cooldown_duration=1
        )

    def fetch_data(self) -> Any:
        if time.monotonic() > self._next_retry_time:
            try:
                discovery_response = httpx.get(
                    self._discovery_url, verify=self._ssl_context, timeout=_FETCH_TIMEOUT_SECONDS
                )
                self.uri = discovery_response.raise_for_status().json()["jwks_uri"]
                if not is_secure_url(self.uri):
                    raise ValueError
                return super().fetch_data()
            except Exception:
                log.warning("The token issuer's keys cannot be read.", exc_info=True)
                self._next_retry_time = time.monotonic() + _RETRY_DELAY_SECONDS
        raise HTTPException(
            503, "The token issuer's keys cannot be read.", {"Retry-After": str(_RETRY_DELAY_SECONDS)}
        )


def _split_scope_claim(claim: Any) -> list[Any]:
    if isinstance(claim, str):
        return claim.split()
    return claim if isinstance(claim, list) else []
