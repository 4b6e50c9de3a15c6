"""The result of `shapley`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from shapward.errors import ShapwardError
from shapward.methods.shapley.options import ShapleyOptions
from shapward.reports.reportable_result import ReportableResult
from shapward.results.table_io import (
    read_indexed_table,
    read_saved_table,
    to_json_records,
    write_indexed_table,
    write_table,
)
from shapward.statistics.ranking import ALL_ROWS_LABEL


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ShapleyResult(ReportableResult):
    """Shapley values by row and player. A row's values sum to its prediction minus `base_value`.

    With several outputs, the columns are a two-level MultiIndex: `values["2"]` is the table for class 2.
    """

    kind = "shapley"

    values: pd.DataFrame
    """The Shapley values, of shape (n_rows, n_players)."""
    errors: pd.DataFrame
    """Sampling standard errors, conditional on the background. Zero where values are exact."""
    total_errors: pd.DataFrame | None = None
    """For conditional values: `errors` combined with the uncertainty of the dependence model."""
    dependence_fit: pd.DataFrame | None = None
    """For conditional values: each candidate `approach`, its held-out `msev`, and whether it was `chosen`."""
    base_value: float | pd.Series
    """The mean prediction over the background: a float, or a Series with one value per output."""
    converged: bool
    rounds: int
    features: pd.DataFrame
    """The feature values of the explained rows."""
    groups: dict[str, list[str]]
    """The feature names of each player."""
    dendrogram: pd.DataFrame | None
    options: ShapleyOptions
    notes: tuple[str, ...]
    value_units: str | None = None
    """The unit of `values`, such as log-odds. None means the unit of the outcome."""
    _compute_ranking: Callable[[], pd.DataFrame]

    def __repr__(self) -> str:
        return f"<ShapleyResult ({self.options.method}): {len(self.values)} rows, {len(self.groups)} players>"

    @cached_property
    def ranking(self) -> pd.DataFrame:
        """Players sorted by mean |value|, with intervals for means and ranks: overall, then per subgroup."""
        return self._compute_ranking()

    @property
    def precision(self) -> float:
        """The RMS standard error divided by the RMS value. The `tolerance` option bounds this ratio."""
        error_norm, value_norm = (
            np.linalg.norm(table.to_numpy().ravel()) for table in (self.errors, self.values)
        )
        return float(error_norm / (value_norm or 1))

    def to_shap(self) -> Any:
        """Convert to a `shap.Explanation` for that package's plots. The feature value of a group is NaN."""
        try:
            import shap
        except ImportError:
            raise ShapwardError("to_shap requires the shap package: pip install shap") from None
        player_names, base_value = list(self.groups), np.asarray(self.base_value)
        ungrouped_features = [
            player_name for player_name in player_names if self.groups[player_name] == [player_name]
        ]
        display_table = self.features[ungrouped_features].reindex(columns=player_names)
        numeric_table = display_table.apply(
            lambda column: column.cat.codes.where(column.notna()) if column.dtype == "category" else column
        )

        def to_player_array(table: pd.DataFrame) -> np.ndarray:
            value_tensor = (
                table.to_numpy(copy=True).reshape(len(table), base_value.size, -1).transpose(0, 2, 1)
            )
            return value_tensor if base_value.ndim else value_tensor[:, :, 0]

        return shap.Explanation(
            values=to_player_array(self.values),
            base_values=np.repeat(base_value[None], len(display_table), axis=0),
            data=numeric_table.to_numpy(float),
            display_data=display_table.to_numpy(),
            feature_names=player_names,
            output_names=list(self.base_value.index) if isinstance(self.base_value, pd.Series) else None,
            error_std=to_player_array(self.errors),
        )

    def summary(self) -> dict[str, Any]:
        overall_ranking = self.ranking[self.ranking["subgroup"] == ALL_ROWS_LABEL].drop(
            columns=["subgroup", "rows"]
        )
        base_value = self.base_value
        return {
            "rows": len(self.values),
            "base_value": base_value.to_dict() if isinstance(base_value, pd.Series) else base_value,
            "ranking": to_json_records(overall_ranking),
            "value_units": self.value_units,
            "converged": self.converged,
            "precision": self.precision,
            "rounds": self.rounds,
            "groups": self.groups,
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
        for table_name in ("values", "errors", "total_errors", "features"):
            if (table := getattr(self, table_name)) is not None:
                write_indexed_table(flatten_columns(table), directory, table_name)
        if self.dependence_fit is not None:
            write_table(self.dependence_fit, directory, "dependence_fit")
        write_table(self.ranking, directory, "ranking")
        if self.dendrogram is not None:
            write_table(self.dendrogram, directory, "dendrogram")

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        values, errors, base_value = (
            read_indexed_table(directory, "values"),
            read_indexed_table(directory, "errors"),
            summary["base_value"],
        )
        if isinstance(base_value, dict):
            base_value = pd.Series(base_value).rename_axis("output")
            values.columns = errors.columns = pd.MultiIndex.from_product(
                [base_value.index, list(summary["groups"])], names=["output", "player"]
            )
        is_fitted = "dependence_fit" in summary
        return cls(
            values=values,
            errors=errors,
            total_errors=read_indexed_table(directory, "total_errors").set_axis(values.columns, axis=1)
            if is_fitted
            else None,
            dependence_fit=read_saved_table(directory, "dependence_fit") if is_fitted else None,
            base_value=base_value,
            value_units=summary.get("value_units"),
            converged=summary["converged"],
            rounds=summary["rounds"],
            features=read_indexed_table(directory, "features"),
            groups=summary["groups"],
            dendrogram=read_saved_table(directory, "dendrogram") if summary["clustered"] else None,
            options=ShapleyOptions.parse(summary["options"]),
            notes=tuple(summary["notes"]),
            _compute_ranking=read_saved_table(directory, "ranking").copy,
        )


def flatten_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with two-level column labels joined as `output: player`."""
    return table if table.columns.nlevels == 1 else table.set_axis(table.columns.map(": ".join), axis=1)
