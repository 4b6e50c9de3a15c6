"""The RPC loop of a sandbox process: JSON-lines requests on standard input, responses on standard output."""

import json
import logging
import os
import threading
from typing import Any

from pydantic_core import to_jsonable_python

from shapward.errors import ShapwardError
from shapward_jobs.runtime.input_loader import InputLoader
from shapward_jobs.runtime.logging_config import format_traceback
from shapward_jobs.runtime.periodic import PeriodicTask
from shapward_jobs.runtime.processes import initialize_child_process
from shapward_jobs.storage.factory import open_store

EVICTION_INTERVAL_SECONDS = 5
"""Interval between checks for cached inputs that were deleted from the store, possibly by another gateway."""

log = logging.getLogger("shapward.gateway")


class RpcHandler:
    """Base class of RPC handlers. A subclass adds the methods that the gateway may call."""

    def __init__(self, loader: InputLoader) -> None:
        self._loader = loader
        self.request_lock = threading.Lock()

    def warm_up(self) -> None:
        """Perform slow initialization before the first request is read."""

    def evict_deleted_inputs(self) -> None:
        """Evict deleted inputs. The store is queried without the lock, so it cannot block requests."""
        if deleted_paths := self._loader.find_deleted_paths(self._get_cached_paths()):
            with self.request_lock:
                self._evict_paths(deleted_paths)

    def _get_cached_paths(self) -> set[str]:
        return self._loader.get_cached_model_paths()

    def _evict_paths(self, paths: set[str]) -> None:
        self._loader.evict_models(paths)


def serve_requests(handler_class: type[RpcHandler]) -> None:
    settings, request_queue = initialize_child_process()
    with os.fdopen(os.dup(1), "w") as response_stream:
        # Discard the output of native parsers, which may contain file contents.
        devnull_descriptor = os.open(os.devnull, os.O_WRONLY)
        os.dup2(devnull_descriptor, 1)
        handler = handler_class(InputLoader(open_store(settings)))
        handler.warm_up()
        os.dup2(devnull_descriptor, 2)
        PeriodicTask(
            "Evicting deleted inputs", handler.evict_deleted_inputs, EVICTION_INTERVAL_SECONDS, log
        ).start_thread()
        while True:
            print(json.dumps(_handle_request(handler, request_queue.get())), file=response_stream, flush=True)


def _handle_request(handler: RpcHandler, request: bytes) -> dict[str, Any]:
    method_name, arguments = json.loads(request)
    try:
        with handler.request_lock:
            value = getattr(handler, method_name)(**arguments)
        return {
            "value": to_jsonable_python(value, inf_nan_mode="null", fallback=lambda scalar: scalar.item())
        }
    except ShapwardError as error:
        return {"error": type(error).__name__, "detail": str(error)}
    except Exception as error:
        return {
            "exception": type(error).__name__,
            "errno": getattr(error, "errno", None),
            "trace": format_traceback(error),
        }
