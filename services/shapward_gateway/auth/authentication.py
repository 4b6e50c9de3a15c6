"""Resolves a bearer credential (an API key or an OIDC token) to a tenant and a scope."""

from fastapi import HTTPException

from shapward_gateway.auth.oidc import TokenError, TokenVerifier
from shapward_gateway.batch_loader import BatchLoader
from shapward_jobs.audit_log import AuditLogEntry
from shapward_jobs.tenants.api_keys import API_KEY_PREFIX, Scope


async def authenticate_credential(
    key_loader: BatchLoader[str],
    token_verifier: TokenVerifier | None,
    credential: str,
    audit_entry: AuditLogEntry,
) -> tuple[str, Scope | None]:
    """Return the credential's tenant and scope. Keys are not cached, so revocation is immediate."""
    if token_verifier and not credential.startswith(API_KEY_PREFIX):
        try:
            subject, tenant, scope = await token_verifier.verify_token(credential)
        except TokenError as error:
            raise _build_unauthorized_error(f"The access token is invalid: {error}.") from None
        audit_entry.actor, audit_entry.tenant = f"oidc:{subject}", tenant
        return tenant, scope
    if not (key_record := await key_loader.load_row(credential)):
        raise _build_unauthorized_error("The API key is not known.")
    audit_entry.actor, audit_entry.tenant = key_record.id, key_record.tenant
    if key_record.revoked_at:
        raise _build_unauthorized_error("The API key has been revoked.")
    return key_record.tenant, key_record.scope


def _build_unauthorized_error(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": 'Bearer error="invalid_token"'})
