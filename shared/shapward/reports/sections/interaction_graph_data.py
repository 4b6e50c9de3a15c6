"""The JSON data of the interactive graph and its plots. It contains bin means, never individual rows."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.reports import fonts, privacy
from shapward.reports.figures.colours import GRAPH_COLOURS
from shapward.reports.figures.graph import build_graph_legend, format_node_label
from shapward.reports.formatting import format_number, format_score
from shapward.reports.sections.contributions import Contributions
from shapward.statistics.features import Feature
from shapward.statistics.interaction_graph.graph import (
    DEFAULT_MAX_PAIRS,
    DEFAULT_TOP_PERCENT,
    InteractionGraph,
)

MAX_PAIRS = 1200
"""Covers all pairs of 49 features. More edges are not distinguishable on a screen."""
MAX_NODES = 500
ALWAYS_VISIBLE_NODE_COUNT = 24
"""The number of largest nodes that are displayed even if they have no edge."""

NamedPairValues = Iterable[tuple[str, str, FloatArray]]


class _FeatureBins:
    """Three binnings of a feature: fine for its plots, coarse for stratified plots, and as the strata."""

    def __init__(self, feature: Feature) -> None:
        self.feature, row_count = feature, len(feature.values)
        self.fine_bins = privacy.assign_bins(feature, int(np.clip(row_count // 15, 4, 16)))
        self.coarse_bins = privacy.assign_bins(feature, int(np.clip(row_count // 50, 3, 8)))
        self.stratum_bins = privacy.assign_bins(feature, 3)

    @cached_property
    def json_fields(self) -> dict[str, Any]:
        stratum_count = self.stratum_bins.max() + 1
        range_labels = (
            ["low", "middle", "high"][:: 1 if stratum_count == 3 else 2]
            if stratum_count > 1
            else ["recorded"][:stratum_count]
        )
        stratum_labels = self._build_axis_data(self.stratum_bins).get("names", range_labels)
        return {
            "fine": self._build_axis_data(self.fine_bins),
            "coarse": self._build_axis_data(self.coarse_bins),
            "strata": stratum_labels,
        }

    def _build_axis_data(self, bin_indices: IntArray) -> dict[str, Any]:
        feature = self.feature
        bin_means = privacy.compute_bin_means(bin_indices, np.nan_to_num(feature.values))
        categories_by_bin = [
            np.unique(feature.values[bin_indices == i])
            for i in range(len(bin_means) * privacy.is_categorical(feature))
        ]
        if categories_by_bin and (
            feature.is_categorical or all(len(bin_categories) == 1 for bin_categories in categories_by_bin)
        ):
            return {
                "names": [
                    ", ".join(map(feature.get_label, bin_categories)) for bin_categories in categories_by_bin
                ]
            }
        return {"x": _round_values(bin_means, 5)}


def build_graph_data(
    graph: InteractionGraph,
    main_effects: Contributions,
    pair_values: NamedPairValues,
    stability_notes: Mapping[tuple[str, str], str],
) -> dict[str, Any]:
    """Build the JSON data for templates/graph.js.

    `pair_values` yields (player name, player name, I[:, j, k]) for any subset of pairs, in any order.
    """
    labels, edges, n_pairs = main_effects.labels, graph.edges[: 2 * MAX_PAIRS], len(graph.edges) // 2
    edges = edges[(edges["mean_abs"] > 0) & (edges["mean_abs"] >= graph.thresholds.arrow_threshold)]
    nodes = graph.nodes.sort_values("mean_abs", ascending=False, kind="stable")
    nodes = nodes[(np.arange(len(nodes)) < MAX_NODES) | nodes["feature"].isin(edges["source"])]
    bins_by_feature = {
        feature_name: _FeatureBins(feature)
        for feature_name in nodes["feature"]
        if (feature := main_effects.get_feature(feature_name))
    }
    effects_by_feature = {
        feature_name: main_effects.values[feature_name].to_numpy(float) for feature_name in bins_by_feature
    }
    required_edges = set(zip(edges["source"], edges["target"], strict=True))
    edge_plots = dict(_generate_edge_plots(pair_values, required_edges, bins_by_feature, effects_by_feature))
    index_by_feature = {feature_name: i for i, feature_name in enumerate(nodes["feature"])}
    top_percent = graph.thresholds.top_percent
    return {
        "nodes": [
            {
                "name": labels.get_label(node.feature),
                "lines": _wrap_label(format_node_label(node, labels)),
                "axis": labels.format_axis_label(node.feature),
                "size": node.mean_abs,
                "colour": GRAPH_COLOURS[node.colour],
                "sentence": f"{format_node_label(node, labels)}: its main effect averages "
                f"{format_number(node.mean_abs)} "
                f"{labels.value_units}, up or down{_format_correlations(node)}.",
            }
            | (
                feature_bins.json_fields
                | {
                    "main": _round_values(
                        privacy.compute_bin_means(feature_bins.fine_bins, effects_by_feature[node.feature])
                    )
                }
                if (feature_bins := bins_by_feature.get(node.feature))
                else {}
            )
            for node in nodes.itertuples()
        ],
        "arrows": [
            {
                "source": index_by_feature[edge.source],
                "target": index_by_feature[edge.target],
                "size": edge.mean_abs,
                "colour": GRAPH_COLOURS[edge.colour],
                "dashed": bool(edge.dashed),
                "sentence": describe_edge(edge, main_effects)
                + stability_notes.get((edge.source, edge.target), ""),
                **edge_plots.get((edge.source, edge.target), {}),
            }
            for edge in edges.itertuples()
        ],
        "pairs": n_pairs,
        "percent": min(DEFAULT_TOP_PERCENT, 100 * DEFAULT_MAX_PAIRS / max(n_pairs, 1))
        if top_percent is None
        else top_percent,
        "most_percent": min(100, 100 * MAX_PAIRS / max(n_pairs, 1)),
        "least": graph.thresholds.node_threshold,
        "always": ALWAYS_VISIBLE_NODE_COUNT,
        "units": labels.value_units,
        "key": build_graph_legend(graph.thresholds.weak_correlation),
        "unplotted": "No plots: one end is a group, or this pair is too weak for its rows to have been kept.",
    }


def describe_edge(edge: Any, main_effects: Contributions) -> str:
    source_label, target_label = (
        main_effects.labels.get_label(edge.source),
        main_effects.labels.get_label(edge.target),
    )
    if edge.colour in ("black", "grey"):
        return (
            f"In the model, {source_label} interacts with {target_label}, in no clear "
            f"direction{_format_correlations(edge)}."
        )
    subject_phrase = f"higher {source_label}" if pd.isna(edge.level) else f"{source_label} = {edge.level}"
    verb_phrase = "weakly " * edge.dashed + ("amplifies" if edge.colour == "red" else "attenuates")
    return (
        f"In the model, {subject_phrase} {verb_phrase} the main effect of "
        f"{target_label}{_format_correlations(edge)}."
    )


def _format_correlations(graph_element: Any) -> str:
    has_correlation = pd.notna(graph_element.spearman)
    return (
        f" (Spearman {format_score(graph_element.spearman)}, Pearson {format_score(graph_element.pearson)})"
        * has_correlation
    )


def _wrap_label(label: str) -> list[str]:
    """Wrap `label` into at most three lines. It is not escaped, because the browser's fonts render it."""
    if fonts.escape_unprintable(label) == label:
        return fonts.wrap_text(label, 208, 13, 3).split("\n")
    return [label[start : start + 16] for start in range(0, min(len(label), 48), 16)]


def _generate_edge_plots(
    pair_values: NamedPairValues,
    required_edges: set[tuple[str, str]],
    bins_by_feature: Mapping[str, _FeatureBins],
    main_effects: Mapping[str, FloatArray],
) -> Iterator[tuple[tuple[str, str], dict[str, Any]]]:
    effect_signs = {series_name: np.sign(effect) for series_name, effect in main_effects.items()}
    for first_player, second_player, values in pair_values:
        if (
            (first_player, second_player) not in required_edges
            or first_player not in bins_by_feature
            or second_player not in bins_by_feature
        ):
            continue
        raw_values = np.asarray(values, float)
        for source, target in ((first_player, second_player), (second_player, first_player)):
            stratum_bins, coarse_bins, signed_values = (
                bins_by_feature[source].stratum_bins,
                bins_by_feature[target].coarse_bins,
                raw_values * effect_signs[target],
            )
            grid_shape = len(bins_by_feature[source].json_fields["strata"]), coarse_bins.max() + 1
            joint_bins = np.where(
                (stratum_bins < 0) | (coarse_bins < 0), -1, stratum_bins * grid_shape[1] + coarse_bins
            )
            binned_means = {
                series_name: [
                    _round_values(row)
                    for row in privacy.compute_bin_means(
                        joint_bins, y, grid_shape[0] * grid_shape[1]
                    ).reshape(grid_shape)
                ]
                for series_name, y in (("raw", raw_values), ("signed", signed_values))
            }
            yield (
                (source, target),
                binned_means
                | {
                    "trend": _round_values(
                        privacy.compute_bin_means(bins_by_feature[source].fine_bins, signed_values)
                    )
                },
            )


def _round_values(values: FloatArray, significant_digits: int = 3) -> list[float | None]:
    return [float(f"{value:.{significant_digits}g}") if value == value else None for value in values.tolist()]
