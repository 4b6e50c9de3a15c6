"""The report section for a result that has an interaction graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import pandas as pd

from shapward.array_types import FloatArray
from shapward.reports import privacy
from shapward.reports.document import Block, BulletList, Figure, GraphBlock, Section, Text
from shapward.reports.figures import graph as graph_figures
from shapward.reports.figures.layout import FigureLayout
from shapward.reports.formatting import format_number, format_score
from shapward.reports.sections import common
from shapward.reports.sections.contributions import Contributions
from shapward.reports.sections.interaction_graph_data import (
    ALWAYS_VISIBLE_NODE_COUNT,
    NamedPairValues,
    build_graph_data,
    describe_edge,
)
from shapward.statistics.interaction_graph.graph import InteractionGraph

MAX_PRINTED_NODES = 56
MAX_PRINTED_PAIRS = 300
MAX_EDGE_FIGURES = 3
MAX_LISTED_PAIRS = 25

REPORT_TITLE = "How features act together in the model"
_INSTABILITY_WARNING = (
    "The graph's arrows describe one fitted model. In small cohorts most of them change direction when the "
    "model is fitted again."
)
_EXPLANATION_TEXT = Text(
    "Each circle is a feature, sized by its main effect: what it contributes by itself. An arrow shows that "
    "higher values of one feature strengthen (amplify) or weaken (attenuate) the main effect of another. A "
    "thicker arrow is a larger interaction. The graph describes the model, and is no test against the "
    "outcome."
)


@dataclass(frozen=True)
class GraphSectionBuilder:
    unmasked_graph: InteractionGraph
    main_effects: Contributions
    get_pair_values: Callable[[str, str], FloatArray]
    """Returns the interaction values I[:, j, k] of one of the strongest pairs."""
    load_pair_values: Callable[[], NamedPairValues]
    edge_stability: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """For each (source, target) edge, the number of refits with the same sign, formatted as `7 of 8`."""

    @cached_property
    def graph(self) -> InteractionGraph:
        """The graph with the category name masked for each binary feature that has a rare category."""
        nodes, edges = self.unmasked_graph.node_measures, self.unmasked_graph.edge_measures
        binary_features = filter(
            None, map(self.main_effects.get_feature, nodes["feature"][nodes["level"].notna()])
        )
        masked_features = [
            feature.name
            for feature in binary_features
            if not privacy.compute_disclosure_mask(feature)[feature.observed_mask].all()
        ]
        return InteractionGraph(
            nodes.assign(level=nodes["level"].mask(nodes["feature"].isin(masked_features))),
            edges.assign(level=edges["level"].mask(edges["source"].isin(masked_features))),
            self.unmasked_graph.thresholds,
        )

    def build_summary_section(self, notes: Sequence[str]) -> Section:
        return common.build_summary_section(
            [common.NOT_ASSESSED_TEXT],
            self._build_summary_blocks(),
            [*notes, common.MODEL_ONLY_WARNING, _INSTABILITY_WARNING],
        )

    def _build_summary_blocks(self) -> list[Block]:
        if len(self.main_effects.values) < privacy.MIN_CATEGORY_ROWS:
            return [common.INSUFFICIENT_ROWS_TEXT]
        sentences = [describe_edge(edge, self.main_effects) for edge in self._select_top_edges().itertuples()]
        if not sentences:
            return [Text("No two features interact in the model strongly enough to be drawn.")]
        return [Text("The strongest interactions:"), BulletList(sentences)]

    def build_section(self) -> Section:
        if len(self.main_effects.values) < privacy.MIN_CATEGORY_ROWS:
            return Section("Interactions", [])
        stability_notes = {
            endpoints: f" It kept this direction in {refit_count_text} refits."
            for endpoints, refit_count_text in self.edge_stability.items()
        }
        caption = (
            "The interaction graph. A feature with two levels is named with the level that counts as high. "
            f"Beyond the {ALWAYS_VISIBLE_NODE_COUNT} largest, a feature appears only with an arrow. The "
            f"printed and downloaded picture shows the {len(self._select_printed_edges()) // 2} strongest "
            "pairs."
        )
        graph_block = GraphBlock(
            "graph",
            caption,
            self._draw_graph,
            lambda: build_graph_data(self.graph, self.main_effects, self.load_pair_values(), stability_notes),
        )
        edge_figures = [
            Figure(
                f"arrow-{rank}",
                f"Behind an arrow. {describe_edge(edge, self.main_effects)}{self.main_effects.sampling_note}",
                partial(self._draw_edge_panels, source=edge.source, target=edge.target),
            )
            for rank, edge in enumerate(self._select_top_edges().itertuples(), 1)
            if edge.source in self.main_effects.features and edge.target in self.main_effects.features
        ]
        return Section(
            "Interactions", [_EXPLANATION_TEXT, graph_block, *edge_figures, *self._build_edge_table()]
        )

    def _select_top_edges(self) -> pd.DataFrame:
        """Return, for each of the strongest pairs, the edge with the larger absolute Spearman correlation."""
        edges = self.graph.arrows.head(2 * MAX_EDGE_FIGURES)
        return edges.loc[edges["spearman"].abs().fillna(0).groupby(edges.index // 2).idxmax()]

    def _select_printed_edges(self) -> pd.DataFrame:
        """Return the strongest edges within the limits `MAX_PRINTED_PAIRS` and `MAX_PRINTED_NODES`."""
        edges = self.graph.arrows.head(2 * MAX_PRINTED_PAIRS)
        cumulative_node_counts = (~edges["source"].duplicated()).cumsum()
        return edges[cumulative_node_counts.groupby(edges.index // 2).transform("max") <= MAX_PRINTED_NODES]

    def _draw_graph(self, layout: FigureLayout) -> None:
        edges, nodes = self._select_printed_edges(), self.graph.nodes.query("drawn")
        nodes = nodes.sort_values("mean_abs", ascending=False, kind="stable", ignore_index=True)
        connected_mask = nodes["feature"].isin(edges["source"])
        within_limit_mask = (~connected_mask).cumsum() <= MAX_PRINTED_NODES - connected_mask.sum()
        visible_nodes = nodes[
            connected_mask | ((nodes.index < ALWAYS_VISIBLE_NODE_COUNT) & within_limit_mask)
        ]
        graph_figures.draw_graph(
            layout, visible_nodes, edges, self.main_effects.labels, self.graph.thresholds.weak_correlation
        )

    def _draw_edge_panels(self, layout: FigureLayout, source: str, target: str) -> None:
        source_feature, target_feature = (
            self.main_effects.get_feature(source),
            self.main_effects.get_feature(target),
        )
        assert source_feature and target_feature
        main_effect = self.main_effects.values[target].to_numpy(float)
        graph_figures.draw_edge_panels(
            layout,
            source_feature,
            target_feature,
            main_effect,
            self.get_pair_values(source, target),
            self.main_effects.labels,
        )

    def _build_edge_table(self) -> list[Block]:
        edges, labels = self.graph.arrows.head(2 * MAX_LISTED_PAIRS), self.main_effects.labels
        columns = {
            "From": map(labels.get_label, edges["source"]),
            "To": map(labels.get_label, edges["target"]),
            "Pair": edges["pair_type"],
            "Size": map(format_number, edges["mean_abs"]),
            "Spearman": map(format_score, edges["spearman"]),
            "Pearson": map(format_score, edges["pearson"]),
        }
        if self.edge_stability:
            endpoints = zip(edges["source"], edges["target"], strict=True)
            columns["Same sign|in refits"] = (self.edge_stability.get(edge, "–") for edge in endpoints)
        return common.build_table(
            f"The strongest arrows, with their size in {labels.value_units}.", columns, 3
        )

    def describe_method(self) -> str:
        return (
            "Interactions were summarised as a directed graph (Furger et al., 2025). An arrow's strength "
            "is the mean absolute Shapley interaction value, and its sign is Spearman's correlation of the "
            "source feature with that value times the sign of the target's main effect; correlations under "
            f"{self.graph.thresholds.weak_correlation:g} in size were marked as weak."
        )
