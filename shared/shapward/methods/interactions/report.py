"""The report of `interactions`."""

from collections.abc import Mapping

from shapward.methods.interactions.result import InteractionsResult
from shapward.reports import privacy
from shapward.reports.document import Block, Document, Section
from shapward.reports.formatting import ReportLabels
from shapward.reports.options import ReportOptions
from shapward.reports.sections import common, contributions
from shapward.reports.sections.contributions import Contributions
from shapward.reports.sections.interaction_graph import REPORT_TITLE, GraphSectionBuilder
from shapward.reports.sections.interaction_graph_data import NamedPairValues
from shapward.reports.sections.waterfall import build_waterfall_section


def build_document(result: InteractionsResult, options: ReportOptions) -> Document:
    labels, player_noun, row_count = (
        ReportLabels.from_options(options, result.value_units),
        common.get_player_type(result.groups),
        len(result.values),
    )
    graph_pages, player_contributions = (
        build_graph_pages(result, labels, {}),
        Contributions.from_values(result.values, result.features, result.groups, labels),
    )
    detail_blocks: list[Block] = [
        contributions.EXPLANATION_TEXT,
        player_contributions.build_beeswarm_figure("beeswarm"),
        *player_contributions.build_dependence_figures(),
    ]
    method_description = (
        f"Exact {result.options.method} Shapley interaction values (Lundberg et al., 2020) of "
        f"{len(result.groups):,} {player_noun}s were computed for {row_count:,} rows."
    )
    return Document(
        REPORT_TITLE,
        f"Main effects and interactions of {len(result.groups):,} {player_noun}s in {row_count:,} rows",
        [
            graph_pages.build_summary_section(result.notes),
            graph_pages.build_section(),
            Section("Contributions", detail_blocks * (row_count >= privacy.MIN_CATEGORY_ROWS)),
            build_waterfall_section(options.row, player_contributions, result.base_value),
            common.build_row_count_section(
                [("Explained", row_count)], *common.build_group_table(result.groups, labels)
            ),
            common.build_methods_section(method_description, graph_pages.describe_method(), options=options),
        ],
    )


def build_graph_pages(
    result: InteractionsResult, labels: ReportLabels, edge_stability: Mapping[tuple[str, str], str]
) -> GraphSectionBuilder:
    def iterate_pairs() -> NamedPairValues:
        player_names = list(result.values.columns)
        for pair_indices, chunk_values in result.pair_values.iter_chunks():
            yield from (
                (player_names[j], player_names[k], pair_values)
                for (j, k), pair_values in zip(pair_indices, chunk_values, strict=True)
            )

    main_contributions = Contributions.from_values(
        result.main_effects, result.features, result.groups, labels
    )
    return GraphSectionBuilder(result.graph(), main_contributions, result.pair, iterate_pairs, edge_stability)
