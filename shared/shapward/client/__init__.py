"""The library's methods, executed on a Shapward service."""

from shapward.client.client import Client, is_id

__all__ = ["Client", "is_id"]
