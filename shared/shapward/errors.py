"""Exception classes. Their messages may contain table values, so they are never logged."""

from collections.abc import Iterable


class ShapwardError(Exception):
    """Base class of the exceptions that Shapward raises for expected failures."""


class ModelError(ShapwardError):
    """A model cannot be loaded, or does not support the requested operation."""


class TableError(ShapwardError):
    """A table cannot be read, or is incompatible with the model."""


class OptionError(ShapwardError):
    """An option is unknown, out of range, or inconsistent with the inputs."""


class LimitError(ShapwardError):
    """An input exceeds a documented limit."""


class ServiceError(ShapwardError):
    """A service rejected a request, was unreachable, or failed a job."""


def get_error_class(name: str) -> type[ShapwardError] | None:
    """Return the input error class called `name`, or None. Used to deserialize another process's error."""
    return {
        error_class.__name__: error_class for error_class in (ModelError, TableError, OptionError, LimitError)
    }.get(name)


def format_names(names: Iterable[object], max_names: int = 8) -> str:
    """Format the first `max_names` of `names` for a message: `'a', 'b' and 3 more`."""
    name_list = list(names)
    # Escape a name only if it has non-printable characters, which a terminal could interpret.
    formatted_names = ", ".join(
        f"'{name}'" if name.isprintable() else repr(name) for name in map(str, name_list[:max_names])
    )
    return (
        formatted_names
        if len(name_list) <= max_names
        else f"{formatted_names} and {len(name_list) - max_names} more"
    )
