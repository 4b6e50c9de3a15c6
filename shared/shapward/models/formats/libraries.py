"""Identifies the library of an object without importing that library."""

from typing import Any


def is_from_library(library: str, source: Any) -> bool:
    """Return whether the class of `source`, or a base class, is defined in the package `library`."""
    return any(base_class.__module__.partition(".")[0] == library for base_class in type(source).__mro__)
