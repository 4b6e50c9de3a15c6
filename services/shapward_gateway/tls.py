"""Builds the gateway's TLS server context."""

import ssl

from shapward.errors import OptionError
from shapward_jobs.settings import Settings


def create_server_context(settings: Settings) -> ssl.SSLContext:
    """Return a server context with Python's defaults: TLS 1.2 or newer, with forward secrecy."""
    assert settings.tls_cert
    try:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=settings.tls_client_ca)
        # An empty password stops OpenSSL from prompting for one on the terminal.
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise OptionError(
            f"The TLS files cannot be used ({error.strerror}). tls_cert, tls_key and tls_client_ca must be "
            "PEM files, and the key must match the certificate and have no passphrase."
        ) from None
    if settings.tls_client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
    return context
