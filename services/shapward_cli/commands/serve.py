"""Runs the gateway and the workers under one supervisor."""

import logging
import signal
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from joblib import cpu_count

from shapward.errors import OptionError, ServiceError
from shapward_gateway.tls import create_server_context
from shapward_jobs.backend import Backend
from shapward_jobs.runtime.logging_config import configure_logging
from shapward_jobs.settings import LOOPBACK_HOSTS, Settings
from shapward_worker.supervisor import Supervisor


class Service(NamedTuple):
    backend: Backend
    url: str | None
    n_workers: int
    stop_event: threading.Event


@contextmanager
def run_service(settings: Settings, *, with_gateway: bool) -> Iterator[Service]:
    """Start the service described by `settings`, and stop it when the context exits."""
    configure_logging(settings.log_level)
    n_workers = cpu_count() if settings.workers is None else settings.workers
    if not with_gateway and not n_workers:
        raise OptionError("workers must be at least 1 when no gateway runs, got 0.")
    if with_gateway and settings.tls_cert:
        create_server_context(settings)
    elif with_gateway and settings.host not in LOOPBACK_HOSTS and not settings.trusted_proxies:
        logging.getLogger("shapward").warning(
            "The gateway listens on a non-loopback address without TLS. "
            "Set tls_cert, or trusted_proxies if a proxy terminates TLS."
        )
    with ExitStack() as stack:
        # The supervisor owns the socket, so connections are queued while a gateway starts or restarts.
        listener = (
            stack.enter_context(_create_listener(settings.host, settings.port)) if with_gateway else None
        )
        backend = Backend(settings)
        backend.initialize_storage(create_initial_key=with_gateway)
        url = _format_url(listener, settings) if listener else None
        supervisor = Supervisor(backend, n_workers, listener)
        stop_event = threading.Event()
        thread = threading.Thread(target=supervisor.run_until_stopped, args=(stop_event,))
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop_event.set)
        yield Service(backend, url, n_workers, stop_event)


@contextmanager
def run_temporary_service() -> Iterator[tuple[str, str]]:
    """Yield the URL and API key of a two-worker service whose data directory is deleted on exit."""
    with tempfile.TemporaryDirectory() as data_directory:
        # Pass every setting explicitly, so that no SHAPWARD_* variable can select a production backend.
        setting_values: dict[str, Any] = {
            name: field.default for name, field in Settings.model_fields.items()
        }
        setting_values.update(data_dir=Path(data_directory), port=0, workers=2, log_level="WARNING")
        with run_service(Settings(**setting_values), with_gateway=True) as service:
            assert service.url
            yield service.url, service.backend.key_file.read_text()


def run_until_stopped(*, with_gateway: bool, **flags: Any) -> None:
    received_signals: list[int] = []
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda signal_number, _: received_signals.append(signal_number))
    with run_service(Settings.from_flags(**flags), with_gateway=with_gateway) as service:
        if service.url:
            print(f"Shapward is at {service.url}")
            if service.backend.key_file.exists():
                print(f"The first API key is in {service.backend.key_file}")
        print(f"Running {service.n_workers} worker(s) on {service.backend.settings.data_dir}", flush=True)
        while not received_signals:
            if service.stop_event.wait(0.1):
                raise ServiceError("The supervisor exited with an error. See the log for the cause.")


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise ServiceError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Accepted connections inherit TCP_NODELAY. Without it each response body is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _format_url(listener: socket.socket, settings: Settings) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
