"""Entry point of the gateway. The supervisor runs `python -m shapward_gateway SOCKET_DESCRIPTOR`."""

import socket
import sys

from shapward_jobs.runtime.processes import initialize_child_process


def main(socket_descriptor: int) -> None:
    settings, _ = initialize_child_process()

    from shapward_gateway.sandbox.process_pool import Sandbox

    # Create the sandbox first, so that its child process starts concurrently with the imports below.
    sandbox = Sandbox(settings)

    import uvicorn

    from shapward_gateway.app import create_app
    from shapward_gateway.tls import create_server_context
    from shapward_jobs.backend import Backend

    app = create_app()
    app.state.backend, app.state.sandbox = Backend(settings), sandbox
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
        forwarded_allow_ips=settings.trusted_proxies,
        ssl_context_factory=(lambda *_: create_server_context(settings)) if settings.tls_cert else None,
    )
    server = uvicorn.Server(config)
    app.state.is_stopping = lambda: server.should_exit
    server.run([socket.socket(fileno=socket_descriptor)])


if __name__ == "__main__":
    main(int(sys.argv[1]))
