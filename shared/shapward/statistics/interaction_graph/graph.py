"""The node and edge tables of the interaction graph of Furger et al. (2025).

With I the interaction tensor, node j correlates feature j with its main effect I[:, j, j]. The edge
from k to j correlates feature k with I[:, j, k] · sign(I[:, j, j]): positive where high values of k
amplify the main effect of j, negative where they attenuate it.
"""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.options.signatures import OptionValues, expand_options
from shapward.results.table_io import read_saved_table, to_json_records, write_table
from shapward.statistics.features import Feature, read_feature
from shapward.statistics.interaction_graph.correlations import CorrelationCalculator
from shapward.statistics.interaction_graph.graphml import to_graphml
from shapward.statistics.interaction_graph.options import GraphThresholds

FORMAT_VERSION = 1
DEFAULT_TOP_PERCENT, DEFAULT_MAX_PAIRS = 20, 50

ROUNDING_TOLERANCE = 1e-6
"""An interaction below this fraction of the summed main effects is treated as float32 rounding error."""

_MEASURE_COLUMNS = ["mean_abs", "spearman", "pearson", "level"]


@dataclass(frozen=True, eq=False)
class InteractionGraph:
    """All nodes and edges. `thresholds` affects only the style columns and `drawn`."""

    node_measures: pd.DataFrame
    edge_measures: pd.DataFrame
    """Sorted by descending mean |interaction|, with the two edges of a pair in consecutive rows."""
    thresholds: GraphThresholds

    @expand_options(GraphThresholds)
    def redraw(self, *, options: OptionValues) -> Self:
        """Return a copy of the graph with other thresholds, without recomputing its measures.

        A threshold that is not passed keeps its current value.

        Returns
        -------
        InteractionGraph
            The nodes and edges, with `drawn` set by the thresholds.
        """
        return replace(self, thresholds=GraphThresholds.parse(self.thresholds.model_dump() | options))

    @cached_property
    def nodes(self) -> pd.DataFrame:
        nodes = self._add_style_columns(self.node_measures)
        return nodes.assign(drawn=nodes["mean_abs"] >= self.thresholds.node_threshold)

    @cached_property
    def edges(self) -> pd.DataFrame:
        """Both directed edges of every pair. A pair is drawn if `top_percent` exceeds its `percent`."""
        edges = self._add_style_columns(self.edge_measures)
        n_pairs, pair_ranks = len(edges) // 2, np.arange(len(edges)) // 2
        top_percent = self.thresholds.top_percent
        drawn_pair_count = (
            min(DEFAULT_TOP_PERCENT * n_pairs / 100, DEFAULT_MAX_PAIRS)
            if top_percent is None
            else top_percent * n_pairs / 100
        )
        drawn_features = self.nodes["feature"][self.nodes["drawn"]]
        return edges.assign(
            pair_type=np.repeat(_classify_pairs(edges), 2),
            percent=100 * pair_ranks / max(n_pairs, 1),
            drawn=(pair_ranks < math.ceil(drawn_pair_count))
            & (edges["mean_abs"] > 0)
            & (edges["mean_abs"] >= self.thresholds.arrow_threshold)
            & edges["source"].isin(drawn_features)
            & edges["target"].isin(drawn_features),
        )

    @property
    def arrows(self) -> pd.DataFrame:
        """The edges that are drawn."""
        return self.edges[self.edges["drawn"]]

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """A row for each pair. `clear` is False if either edge has `dashed` or `warning` set."""
        forward_edges, reverse_edges = (self.edges.iloc[i::2].reset_index(drop=True) for i in (0, 1))
        pair_types = forward_edges["pair_type"]
        node_signs = np.sign(self.nodes.set_index("feature")["spearman"])
        sign_sums = forward_edges["source"].map(node_signs) + forward_edges["target"].map(node_signs)
        return pd.DataFrame(
            {
                "first": forward_edges["source"],
                "second": forward_edges["target"],
                "mean_abs": forward_edges["mean_abs"],
                "type": pair_types,
                "direction": sign_sums.map({2: "positive", -2: "negative"}).where(pair_types == "synergy"),
                "dominant": forward_edges["target"]
                .where(forward_edges["spearman"] > 0, forward_edges["source"])
                .where(pair_types == "dominance"),
                "clear": ~(
                    forward_edges["dashed"]
                    | reverse_edges["dashed"]
                    | forward_edges["warning"]
                    | reverse_edges["warning"]
                ),
                "drawn": forward_edges["drawn"],
            }
        )

    def to_json(self) -> str:
        """Return the thresholds, nodes, edges and pairs as JSON. An undefined correlation is null."""
        tables = {name: to_json_records(table) for name, table in self._get_tables().items()}
        return json.dumps({"format": FORMAT_VERSION, "thresholds": self.thresholds.model_dump(), **tables})

    def to_graphml(self) -> str:
        """Return the drawn nodes and edges as GraphML, for Cytoscape, Gephi or networkx."""
        return to_graphml(self.nodes[self.nodes["drawn"]], self.arrows)

    def write_files(self, directory: Path) -> None:
        """Write `nodes`, `edges` and `pairs` as CSV and Parquet, `graph.json` and `graph.graphml`."""
        for name, table in self._get_tables().items():
            write_table(table, directory, name)
        (directory / "graph.json").write_text(self.to_json(), encoding="utf-8")
        (directory / "graph.graphml").write_text(self.to_graphml(), encoding="utf-8")

    @staticmethod
    def read_files(directory: Path) -> "InteractionGraph":
        return InteractionGraph(
            read_saved_table(directory, "nodes")[["feature", *_MEASURE_COLUMNS]],
            read_saved_table(directory, "edges")[["source", "target", *_MEASURE_COLUMNS]],
            GraphThresholds.parse(json.loads((directory / "graph.json").read_bytes())["thresholds"]),
        )

    def _get_tables(self) -> dict[str, pd.DataFrame]:
        return {"nodes": self.nodes, "edges": self.edges, "pairs": self.pairs}

    def _add_style_columns(self, measures: pd.DataFrame) -> pd.DataFrame:
        spearman = measures["spearman"]
        opposite_sign_mask = spearman * measures["pearson"] < 0
        return measures.assign(
            colour=np.select(
                [opposite_sign_mask, spearman > 0, spearman < 0], ["black", "red", "blue"], "grey"
            ),
            dashed=~(spearman.abs() >= self.thresholds.weak_correlation),
            warning=opposite_sign_mask,
        )


def _classify_pairs(edges: pd.DataFrame) -> np.ndarray:
    forward_signs, reverse_signs = np.sign(edges["spearman"].to_numpy()).reshape(-1, 2).T
    return np.select(
        [
            edges["mean_abs"].to_numpy()[::2] == 0,
            forward_signs + reverse_signs == 2,
            forward_signs + reverse_signs == -2,
            forward_signs * reverse_signs == -1,
        ],
        ["none", "synergy", "mutual attenuation", "dominance"],
        "undetermined",
    )


class GraphBuilder:
    """Builds an `InteractionGraph` from pair measures that are computed in any order.

    `main_effects` has shape (n_rows, n_players). A player that is not in `features` has NaN correlations.
    """

    def __init__(self, features: pd.DataFrame, main_effects: pd.DataFrame) -> None:
        features = features.rename(columns=str)
        self._player_names = np.array([str(name) for name in main_effects], object)
        self._main_effects = main_effects.to_numpy()
        player_features = [
            read_feature(features, name) if name in features else None for name in self._player_names
        ]
        self._high_category_labels = np.array(
            [_get_high_category_label(feature) for feature in player_features], object
        )
        self.correlation_calculator = CorrelationCalculator(player_features, self._main_effects)

    def build_graph(
        self, measured_chunks: Sequence[tuple[IntArray, FloatArray]], thresholds: GraphThresholds
    ) -> InteractionGraph:
        """Build the graph from (pairs, result of `measure_pairs`) chunks. Omitted pairs have strength 0."""
        player_count = len(self._player_names)
        nodes = pd.DataFrame(
            [
                self.correlation_calculator.measure_node(j, self._main_effects[:, j])
                for j in range(player_count)
            ],
            columns=_MEASURE_COLUMNS[:3],
        )
        measure_matrix = np.full((player_count, player_count, 3), [0, np.nan, np.nan])
        for pairs, measures in measured_chunks:
            interaction_mask = measures[:, 0] > ROUNDING_TOLERANCE * nodes["mean_abs"].sum()
            j, k = np.asarray(pairs)[interaction_mask].T
            measure_matrix[j, k], measure_matrix[k, j] = (
                measures[interaction_mask][:, [0, 1, 2]],
                measures[interaction_mask][:, [0, 3, 4]],
            )
        endpoints = np.transpose(np.triu_indices(player_count, 1))
        endpoints = endpoints[np.argsort(-measure_matrix[endpoints[:, 0], endpoints[:, 1], 0], kind="stable")]
        source_indices, target_indices = endpoints.ravel(), endpoints[:, ::-1].ravel()
        edges = pd.DataFrame(measure_matrix[source_indices, target_indices], columns=_MEASURE_COLUMNS[:3])
        nodes.insert(0, "feature", self._player_names)
        edges.insert(0, "source", self._player_names[source_indices])
        edges.insert(1, "target", self._player_names[target_indices])
        return InteractionGraph(
            nodes.assign(level=pd.array(self._high_category_labels, "string")),
            edges.assign(level=pd.array(self._high_category_labels[source_indices], "string")),
            thresholds,
        )


def _get_high_category_label(feature: Feature | None) -> str | None:
    """Return the label of a binary feature's higher category, which determines its correlations' signs."""
    return (
        feature.get_label(feature.distinct_values[1])
        if feature and len(feature.distinct_values) == 2
        else None
    )


def measure_graph(
    features: pd.DataFrame,
    main_effects: pd.DataFrame,
    chunks: Iterable[tuple[IntArray, FloatArray]],
    **thresholds: Any,
) -> InteractionGraph:
    """Build the graph from `main_effects` (n_rows, n_players), loading one of `chunks` at a time.

    A chunk is player indices of shape (n_pairs, 2) and their values I[:, j, k] of shape (n_pairs, n_rows).
    """
    parsed_thresholds = GraphThresholds.parse(thresholds)
    builder = GraphBuilder(features, main_effects)
    return builder.build_graph(
        [(pairs, builder.correlation_calculator.measure_pairs(pairs, values)) for pairs, values in chunks],
        parsed_thresholds,
    )
