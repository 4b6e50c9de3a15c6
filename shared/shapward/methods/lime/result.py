"""The result of `lime`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from shapward.methods.lime.options import LimeOptions
from shapward.methods.shapley.result import flatten_columns
from shapward.reports.reportable_result import ReportableResult
from shapward.results.table_io import read_indexed_table, read_saved_table, write_indexed_table, write_table

_TABLE_NAMES = ("values", "errors", "effects", "effect_errors", "fits")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class LimeResult(ReportableResult):
    """One local linear model per row. With several outputs, the columns are a MultiIndex: `effects["2"]`."""

    kind = "lime"

    values: pd.DataFrame
    """Contributions (n_rows, n_features): each effect times the row's deviation from the background mean."""
    errors: pd.DataFrame
    effects: pd.DataFrame
    """Slope per unit of a numeric feature, or contrast of a category or missing value with other values."""
    effect_errors: pd.DataFrame
    fits: pd.DataFrame
    """Per-row fit statistics: `r2`, `prediction` (model), `local_prediction`, `intercept` and `draws`."""
    features: pd.DataFrame
    """The feature values of the explained rows."""
    ranking: pd.DataFrame
    converged: bool
    precision: float
    """The RMS standard error divided by the RMS contribution, which is compared with `tolerance`."""
    options: LimeOptions
    notes: tuple[str, ...]
    value_units: str | None = None
    """The unit of `values`, such as log-odds. None means the unit of the outcome."""

    def __repr__(self) -> str:
        return f"<LimeResult: {len(self.values)} rows, median R² {np.median(self.r2):.2f}>"

    @property
    def r2(self) -> pd.Series | pd.DataFrame:
        """The fraction of the prediction variance in each neighbourhood that the local model explains."""
        return self.fits["r2"] if self.fits.columns.nlevels == 1 else self.fits.xs("r2", axis=1, level=1)

    def summary(self) -> dict[str, Any]:
        r2 = self.r2
        return {
            "rows": len(self.values),
            "outputs": list(r2.columns) if isinstance(r2, pd.DataFrame) else None,
            "median_r2": float(np.median(r2)),
            "value_units": self.value_units,
            "converged": self.converged,
            "precision": self.precision,
            "options": self.options.model_dump(mode="json"),
            "notes": list(self.notes),
        }

    def write_files(self, directory: Path) -> None:
        for table_name in (*_TABLE_NAMES, "features"):
            write_indexed_table(flatten_columns(getattr(self, table_name)), directory, table_name)
        write_table(self.ranking, directory, "ranking")

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        tables = {table_name: read_indexed_table(directory, table_name) for table_name in _TABLE_NAMES}
        if output_names := summary["outputs"]:
            for table in tables.values():
                column_names = table.columns[: table.shape[1] // len(output_names)].str.removeprefix(
                    f"{output_names[0]}: "
                )
                table.columns = pd.MultiIndex.from_product(
                    [output_names, column_names], names=["output", None]
                )
        return cls(
            **tables,
            features=read_indexed_table(directory, "features"),
            ranking=read_saved_table(directory, "ranking"),
            value_units=summary.get("value_units"),
            converged=summary["converged"],
            precision=summary["precision"],
            options=LimeOptions.parse(summary["options"]),
            notes=tuple(summary["notes"]),
        )
