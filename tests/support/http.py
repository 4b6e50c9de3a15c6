"""Helpers for tests that send or receive raw HTTP requests."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

NON_TERMINATING_SAGE_OPTIONS = {"outcome": "stay", "tolerance": 1e-9, "max_rounds": 1_000_000}
"""Options for a SAGE job on the sample table that runs until it is cancelled."""


def assert_problem_response(response, expected_status):
    assert (response.status_code, response.headers["Content-Type"]) == (
        expected_status,
        "application/problem+json",
    )
    assert response.json()["status"] == expected_status
    return response.json()["detail"]


@contextmanager
def run_http_server(handle_request):
    """Run an HTTP server on loopback and yield its URL.

    `handle_request(path, headers, body)` must return (status, headers, body).
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, content = handle_request(self.path, dict(self.headers), body)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
