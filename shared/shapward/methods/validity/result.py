"""The result of `validity`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from shapward.methods.validity.options import ValidityOptions
from shapward.reports.reportable_result import ReportableResult
from shapward.results.table_io import read_indexed_table, to_json_records, write_indexed_table

_SUMMARY_COLUMNS = ["p_linear", "q_linear", "p_smooth", "q_smooth", "evidence", "outcome_test"]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ValidityResult(ReportableResult):
    """Test results by player. Indexing and attributes delegate to `table`: `result.loc["age"]`."""

    kind = "validity"

    table: pd.DataFrame
    contributions: pd.DataFrame
    """The tested values, of shape (n_rows, n_players)."""
    outcome: pd.Series
    """The tested outcome: numeric values, or 1 for the positive class and 0 otherwise."""
    performance: dict[str, Any] | None
    groups: dict[str, list[str]]
    options: ValidityOptions
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([repr(self.table[_SUMMARY_COLUMNS]), *self.notes])

    def __getitem__(self, key: Any) -> Any:
        return self.table[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "table":
            raise AttributeError(name)
        return getattr(self.table, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.table)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def ranking(self) -> pd.DataFrame:
        """The summary columns of `table`, sorted by ascending `p_outcome`."""
        return self.table.sort_values("p_outcome", kind="stable")[_SUMMARY_COLUMNS].reset_index()

    def summary(self) -> dict[str, Any]:
        return {
            "rows": int(self.outcome.notna().sum()),
            "ranking": to_json_records(self.ranking),
            "performance": self.performance,
            "groups": self.groups,
            "options": self.options.model_dump(),
            "notes": list(self.notes),
        }

    def write_files(self, directory: Path) -> None:
        write_indexed_table(self.table, directory, "validity")
        write_indexed_table(self.contributions, directory, "contributions")
        write_indexed_table(self.outcome.to_frame(), directory, "outcome")

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        return cls(
            table=read_indexed_table(directory, "validity"),
            contributions=read_indexed_table(directory, "contributions"),
            outcome=read_indexed_table(directory, "outcome").iloc[:, 0],
            performance=summary["performance"],
            groups=summary["groups"],
            options=ValidityOptions.parse(summary["options"]),
            notes=tuple(summary["notes"]),
        )
