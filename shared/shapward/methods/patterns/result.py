"""The result of `patterns`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from shapward.methods.patterns.options import PatternsOptions
from shapward.reports.reportable_result import ReportableResult
from shapward.results.table_io import (
    read_indexed_table,
    read_saved_table,
    to_json_records,
    write_indexed_table,
    write_table,
)

_TABLE_NAMES = (
    "findings",
    "ranking",
    "interactions",
    "categories",
    "comparisons",
    "tukey",
    "fits",
    "margins",
)
_INDEXED_TABLE_NAMES = ("contributions", "features")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class PatternsResult(ReportableResult):
    """The findings and their supporting tables. docs/statistics.md describes every column."""

    kind = "patterns"

    findings: pd.DataFrame
    """A row for each selected feature's effect, then for each significant interaction."""
    ranking: pd.DataFrame
    """All players by descending mean |value|, with their types and the tests between adjacent ranks."""
    interactions: pd.DataFrame
    """The interaction test of each feature with its partner, including non-significant tests."""
    categories: pd.DataFrame
    comparisons: pd.DataFrame
    tukey: pd.DataFrame
    fits: pd.DataFrame
    margins: pd.DataFrame
    contributions: pd.DataFrame
    """The Shapley values of the analysed features and their partners, of shape (n_rows, n_players)."""
    features: pd.DataFrame
    performance: dict[str, Any] | None
    options: PatternsOptions
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join(
            [
                *self.notes,
                *(f"[{finding.evidence}] {finding.sentence}" for finding in self.findings.itertuples()),
            ]
        )

    @property
    def selected(self) -> list[str]:
        """The names of the selected features, in rank order."""
        return list(self.ranking["feature"][self.ranking["selected"]])

    @property
    def types(self) -> dict[str, str]:
        """Each player's type: binary, discrete, continuous, constant or group."""
        return dict(zip(self.ranking["feature"], self.ranking["type"], strict=True))

    def summary(self) -> dict[str, Any]:
        finding_summary = self.findings[["kind", "feature", "partner", "evidence", "sentence"]]
        return {
            "rows": len(self.contributions),
            "selected": self.selected,
            "findings": to_json_records(finding_summary),
            "performance": self.performance,
            "options": self.options.model_dump(),
            "notes": list(self.notes),
        }

    def write_files(self, directory: Path) -> None:
        for name in _TABLE_NAMES:
            write_table(getattr(self, name), directory, name)
        for name in _INDEXED_TABLE_NAMES:
            write_indexed_table(getattr(self, name), directory, name)

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        return cls(
            **{name: read_saved_table(directory, name) for name in _TABLE_NAMES},
            **{name: read_indexed_table(directory, name) for name in _INDEXED_TABLE_NAMES},
            performance=summary["performance"],
            options=PatternsOptions.parse(summary["options"]),
            notes=tuple(summary["notes"]),
        )
