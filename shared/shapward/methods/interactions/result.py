"""The result of `interactions`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import psutil

from shapward.array_types import FloatArray
from shapward.errors import LimitError, OptionError, format_names
from shapward.methods.interactions.options import InteractionsOptions
from shapward.options.signatures import OptionValues, expand_options
from shapward.reports.reportable_result import ReportableResult
from shapward.results.interaction_store import PairValues
from shapward.results.table_io import read_indexed_table, read_saved_table, write_indexed_table, write_table
from shapward.statistics.interaction_graph.graph import InteractionGraph, measure_graph
from shapward.statistics.interaction_graph.options import GraphThresholds

ARCHIVE_FILENAME = "interactions.npz"
MAX_SUMMARY_PAIRS = 20


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class InteractionsResult(ReportableResult):
    """The interaction tensor I of shape (n_rows, n_players, n_players), stored sparsely by pair.

    I[:, j, k] and I[:, k, j] each equal half of the pair's interaction, and I[:, j, j] is the remainder of
    player j's Shapley value. The entries of a row therefore sum to its prediction minus `base_value`.
    """

    kind = "interactions"

    values: pd.DataFrame
    """Shapley values, of shape (n_rows, n_players)."""
    main_effects: pd.DataFrame
    """I[:, j, j], of shape (n_rows, n_players)."""
    strength: pd.DataFrame
    """The mean of |I| over the rows, of shape (n_players, n_players)."""
    base_value: float
    features: pd.DataFrame
    """The feature values of the explained rows."""
    groups: dict[str, list[str]]
    """The feature names of each player."""
    dendrogram: pd.DataFrame | None
    options: InteractionsOptions
    notes: tuple[str, ...]
    pair_values: PairValues
    value_units: str | None = None
    """The unit of `values`, such as log-odds. None means the unit of the outcome."""
    _graphs: list[InteractionGraph] = field(default_factory=list)

    def __repr__(self) -> str:
        row_count, player_count = self.values.shape
        return (
            f"<InteractionsResult: {row_count} rows, {player_count} players, {len(self.pair_values.pairs)} "
            "pairs>"
        )

    @property
    def ranking(self) -> pd.DataFrame:
        """The stored pairs, sorted by descending `mean_abs`."""
        player_names, (first_indices, second_indices) = self.values.columns, self.pair_values.pairs.T
        mean_abs = self.strength.to_numpy()[first_indices, second_indices]
        pairs = pd.DataFrame(
            {
                "first": player_names[first_indices],
                "second": player_names[second_indices],
                "mean_abs": mean_abs,
            }
        )
        return pairs.sort_values("mean_abs", ascending=False, kind="stable", ignore_index=True)

    def pair(self, first: str, second: str) -> FloatArray:
        """Return I[:, first, second], of shape (n_rows,), for the players named `first` and `second`."""
        player_names = self.values.columns
        if unknown_players := [name for name in (first, second) if name not in player_names]:
            raise OptionError(
                f"The result has no player {format_names(unknown_players)}. `first` and `second` must be "
                f"among {format_names(player_names)}."
            )
        if first == second:
            return self.main_effects[first].to_numpy(np.float32)
        return self.pair_values.get_pair_values(player_names.get_loc(first), player_names.get_loc(second))

    def dense(self, rows: Any = slice(None)) -> FloatArray:
        """Return I as a float32 array of shape (n_rows, n_players, n_players).

        `rows` selects rows by position: a slice, integer indices or a boolean mask.
        """
        row_indices = np.arange(len(self.values))[rows].ravel()
        player_count = self.values.shape[1]
        if (required_bytes := 4 * len(row_indices) * player_count**2) > psutil.virtual_memory().available:
            raise LimitError(
                f"The dense tensor requires {required_bytes / 1e9:.1f} GB, which exceeds the available "
                "memory. Select fewer `rows`, as in dense(slice(1000)), or use pair() or graph()."
            )
        tensor = np.zeros((len(row_indices), player_count, player_count), np.float32)
        tensor[:, range(player_count), range(player_count)] = self.main_effects.to_numpy()[row_indices]
        for pairs, values in self.pair_values.iter_chunks():
            tensor[:, pairs[:, 0], pairs[:, 1]] = tensor[:, pairs[:, 1], pairs[:, 0]] = values[
                :, row_indices
            ].T
        return tensor

    @expand_options(GraphThresholds)
    def graph(self, *, options: OptionValues) -> InteractionGraph:
        """Return the interaction graph, which is computed once and cached.

        A threshold that is not passed keeps the value that `interactions` was called with.

        Returns
        -------
        InteractionGraph
            The nodes and edges, with `drawn` set by the thresholds.
        """
        thresholds = self.options.model_dump(include=set(GraphThresholds.model_fields)) | options
        if not self._graphs:
            # A group can have the name of one of its columns, but has no feature values to correlate.
            single_feature_players = [
                name for name, member_features in self.groups.items() if member_features == [name]
            ]
            chunks = self.pair_values.iter_chunks()
            self._graphs.append(
                measure_graph(self.features[single_feature_players], self.main_effects, chunks, **thresholds)
            )
        return self._graphs[0].redraw(**thresholds)

    def summary(self) -> dict[str, Any]:
        return {
            "rows": len(self.values),
            "pairs": len(self.pair_values.pairs),
            "base_value": self.base_value,
            "value_units": self.value_units,
            "ranking": self.ranking.head(MAX_SUMMARY_PAIRS).to_dict("records"),
            "groups": self.groups,
            "clustered": self.dendrogram is not None,
            "options": self.options.model_dump(mode="json"),
            "notes": list(self.notes),
        }

    def write_files(self, directory: Path) -> None:
        for table_name in ("values", "main_effects", "features", "strength"):
            write_indexed_table(getattr(self, table_name), directory, table_name)
        if self.dendrogram is not None:
            write_table(self.dendrogram, directory, "dendrogram")
        self.pair_values.write_archive(directory / ARCHIVE_FILENAME)
        self.graph().write_files(directory)

    @classmethod
    def read_files(cls, directory: Path, summary: dict[str, Any]) -> Self:
        tables = {
            table_name: read_indexed_table(directory, table_name)
            for table_name in ("values", "main_effects", "features", "strength")
        }
        return cls(
            **tables,
            base_value=summary["base_value"],
            value_units=summary.get("value_units"),
            groups=summary["groups"],
            dendrogram=read_saved_table(directory, "dendrogram") if summary["clustered"] else None,
            options=InteractionsOptions.parse(summary["options"]),
            notes=tuple(summary["notes"]),
            pair_values=PairValues.read_archive(directory / ARCHIVE_FILENAME, summary["rows"]),
            _graphs=[InteractionGraph.read_files(directory)],
        )
