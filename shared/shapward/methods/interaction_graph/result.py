"""The result of `interaction_graph`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from shapward.reports.reportable_result import ReportableResult
from shapward.results.table_io import read_indexed_table, write_indexed_table
from shapward.statistics.interaction_graph.graph import InteractionGraph

MAX_STORED_PAIRS = 100
MAX_SUMMARY_PAIRS = 20

_PER_ROW_TABLE_NAMES = ("features", "main_effects", "pair_values")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InteractionGraphResult(InteractionGraph, ReportableResult):
    """An interaction graph with the per-row values of its nodes and of its strongest edges."""

    kind = "interaction_graph"

    features: pd.DataFrame
    main_effects: pd.DataFrame
    pair_values: pd.DataFrame
    """I[:, j, k] of the strongest pairs. Column `str(i)` corresponds to row i of `pairs`."""
    options: dict[str, Any]
    notes: tuple[str, ...]

    @property
    def ranking(self) -> pd.DataFrame:
        """The pairs with a nonzero interaction, sorted by descending `mean_abs`."""
        return self.pairs.loc[self.pairs["mean_abs"] > 0, ["first", "second", "mean_abs", "type"]]

    def summary(self) -> dict[str, Any]:
        return {
            "rows": len(self.features),
            "arrows": len(self.arrows),
            "ranking": self.ranking.head(MAX_SUMMARY_PAIRS).to_dict("records"),
            "options": self.options | self.thresholds.model_dump(),
            "notes": list(self.notes),
        }

    def write_files(self, directory: Path) -> None:
        super().write_files(directory)
        for table_name in _PER_ROW_TABLE_NAMES:
            write_indexed_table(getattr(self, table_name), directory, table_name)

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:  # type: ignore[override]
        graph = InteractionGraph.read_files(directory)
        return cls(
            graph.node_measures,
            graph.edge_measures,
            graph.thresholds,
            **{table_name: read_indexed_table(directory, table_name) for table_name in _PER_ROW_TABLE_NAMES},
            options=summary["options"],
            notes=tuple(summary["notes"]),
        )
