"""The base class of results. A saved result is a directory with `result.json` and CSV and Parquet tables."""

import json
from abc import ABC, abstractmethod
from collections.abc import Container
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from shapward.errors import ShapwardError
from shapward.file_names import SUMMARY_FILE

FORMAT_VERSION = 1


class Result(ABC):
    """The output of the method named `kind`. `types_by_kind` has every subclass that is imported."""

    kind: ClassVar[str]
    types_by_kind: ClassVar[dict[str, type["Result"]]] = {}

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Result.types_by_kind[cls.kind] = cls

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """Return the main values, the resolved `options` and the `notes` as a JSON-serializable dict."""

    @abstractmethod
    def write_files(self, directory: Path) -> None: ...

    @classmethod
    @abstractmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self: ...

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the result into the directory `folder`, from which `shapward.load_result` can load it."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self.write_files(folder)
        summary = {"format": FORMAT_VERSION, "kind": self.kind, **self.summary()}
        (folder / SUMMARY_FILE).write_text(json.dumps(summary, indent=1, allow_nan=False), encoding="utf-8")


def read_summary(directory: Path, supported_kinds: Container[str] | None = None) -> dict[str, Any]:
    """Read the `result.json` of a results directory, and check its format version and its kind."""
    try:
        summary = json.loads((directory / SUMMARY_FILE).read_bytes())
        result_kind, format_version = summary["kind"], summary["format"]
    except (OSError, ValueError, KeyError, TypeError):
        raise ShapwardError(
            f"{directory} is not a results directory: it has no readable {SUMMARY_FILE}."
        ) from None
    if format_version != FORMAT_VERSION or (
        supported_kinds is not None and result_kind not in supported_kinds
    ):
        raise ShapwardError(f"{directory} was written by a newer Shapward version. Upgrade to read it.")
    return summary
