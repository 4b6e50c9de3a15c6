"""JSON-lines logging to standard error. Logs contain ids and tracebacks, but no exception messages."""

import json
import logging
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def format_traceback(error: BaseException) -> str:
    """Return the traceback and type of `error`. The message is omitted: it may contain patient values."""
    return "".join([*traceback.format_tb(error.__traceback__), type(error).__name__])


class JsonFormatter(logging.Formatter):
    """Formats a log record as JSON. Pass `extra={"fields": {...}}` to a logging call to add fields."""

    def format(self, record: logging.LogRecord) -> str:
        error = record.exc_info[1] if record.exc_info else None
        log_fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "process": record.process,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            "trace": error and format_traceback(error),
            **getattr(record, "fields", {}),
        }
        return json.dumps({name: value for name, value in log_fields.items() if value is not None})


def configure_logging(log_level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("shapward").setLevel(log_level)
    # python_multipart logs the bytes of malformed uploads.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
