"""The result of `sage`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from shapward.methods.sage.options import SageOptions
from shapward.reports.reportable_result import ReportableResult
from shapward.results.table_io import read_saved_table, to_json_records, write_table

_SUMMARY_FIELDS = ("converged", "precision", "rounds", "rows", "base_loss", "model_loss", "groups")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SageResult(ReportableResult):
    """The loss reduction attributed to each player. The values sum to `base_loss - model_loss`."""

    kind = "sage"

    values: pd.Series
    errors: pd.Series
    """Monte Carlo standard errors, conditional on the evaluation rows and the background."""
    converged: bool
    precision: float
    """The largest standard error divided by the range of the values, which is compared with `tolerance`."""
    rounds: int
    rows: int
    """The number of evaluated rows, which excludes rows with a missing outcome."""
    base_loss: float
    """The mean loss of predicting the background's mean prediction for every row."""
    model_loss: float
    groups: dict[str, list[str]]
    """The feature names of each player."""
    dendrogram: pd.DataFrame | None
    dependence_fit: pd.DataFrame | None = None
    """For conditional values: each candidate `approach`, its held-out `msev`, and whether it was `chosen`."""
    options: SageOptions
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return f"<SageResult ({self.options.method}): {self.rows} rows, {len(self.groups)} players>"

    @property
    def ranking(self) -> pd.DataFrame:
        """The players with their values and standard errors, sorted by descending value."""
        return self._build_table().sort_values("value", ascending=False, kind="stable", ignore_index=True)

    def summary(self) -> dict[str, Any]:
        return {
            "ranking": self.ranking.to_dict("records"),
            **{field_name: getattr(self, field_name) for field_name in _SUMMARY_FIELDS},
            "clustered": self.dendrogram is not None,
            "options": self.options.model_dump(mode="json"),
            "notes": list(self.notes),
            **(
                {}
                if self.dependence_fit is None
                else {"dependence_fit": to_json_records(self.dependence_fit)}
            ),
        }

    def write_files(self, directory: Path) -> None:
        write_table(self._build_table(), directory, "values")
        if self.dependence_fit is not None:
            write_table(self.dependence_fit, directory, "dependence_fit")
        if self.dendrogram is not None:
            write_table(self.dendrogram, directory, "dendrogram")

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        table = read_saved_table(directory, "values").set_index("player")
        return cls(
            values=table["value"],
            errors=table["error"],
            **{field_name: summary[field_name] for field_name in _SUMMARY_FIELDS},
            dendrogram=read_saved_table(directory, "dendrogram") if summary["clustered"] else None,
            dependence_fit=read_saved_table(directory, "dependence_fit")
            if "dependence_fit" in summary
            else None,
            options=SageOptions.parse(summary["options"]),
            notes=tuple(summary["notes"]),
        )

    def _build_table(self) -> pd.DataFrame:
        return pd.DataFrame({"value": self.values, "error": self.errors}).reset_index()
