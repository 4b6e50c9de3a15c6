"""The specification of a job, sufficient to run it with access to only the file store."""

from importlib.metadata import version
from typing import Any

from pydantic import BaseModel

RELEASE_VERSION = version("shapward")


class StoredInput(BaseModel):
    """A reference to a data set, model or job result in the file store."""

    id: str
    path: str
    options: dict[str, Any] = {}


class JobSpec(BaseModel):
    release: str
    kind: str
    options: dict[str, Any]
    inputs: dict[str, StoredInput]
