"""The report of `interaction_graph`."""

from shapward.array_types import FloatArray
from shapward.methods.interaction_graph.result import InteractionGraphResult
from shapward.reports.document import Document
from shapward.reports.formatting import ReportLabels
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common
from shapward.reports.sections.contributions import Contributions
from shapward.reports.sections.interaction_graph import REPORT_TITLE, GraphSectionBuilder


def build_document(result: InteractionGraphResult, options: ReportOptions) -> Document:
    common.reject_row_option(options, "interaction_graph")
    main_contributions = Contributions(
        result.main_effects, result.features, ReportLabels().apply_options(options)
    )
    pair_names = zip(result.pairs["first"], result.pairs["second"], strict=True)
    stored_pairs = [
        (*player_names, result.pair_values[rank].to_numpy())
        for rank, player_names in zip(result.pair_values, pair_names, strict=False)
    ]

    def get_pair_values(first_player: str, second_player: str) -> FloatArray:
        for j, k, values in stored_pairs:
            if {j, k} == {first_player, second_player}:
                return values
        # The node threshold excluded every pair whose per-row values are stored.
        return result.main_effects[first_player].to_numpy() * float("nan")

    graph_pages = GraphSectionBuilder(result, main_contributions, get_pair_values, lambda: stored_pairs)
    row_count, feature_count = result.main_effects.shape
    return Document(
        REPORT_TITLE,
        f"Main effects and interactions of {feature_count:,} features in {row_count:,} rows",
        [
            graph_pages.build_summary_section(result.notes),
            graph_pages.build_section(),
            common.build_row_count_section([("Explained", row_count)]),
            common.build_methods_section(graph_pages.describe_method(), options=options),
        ],
    )
