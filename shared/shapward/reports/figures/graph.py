"""The static interaction graph, with the layout of templates/graph.js, and the detail panels of an edge."""

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.reports import fonts
from shapward.reports.figures import effects
from shapward.reports.figures.colours import BLUE, GRAPH_COLOURS, GREY, RED, TEXT_COLOUR
from shapward.reports.figures.layout import FIGURE_WIDTH, FONT_SIZE, LINE_HEIGHT, FigureLayout, Legend
from shapward.reports.formatting import ReportLabels
from shapward.statistics.features import Feature

_LAYOUT_HALF_WIDTH, _MAX_LABEL_WIDTH = 108, 116


def build_graph_legend(weak_correlation: float) -> Legend:
    return [
        ("●", RED, "higher values, higher prediction"),
        ("●", BLUE, "higher values, lower prediction"),
        ("→", RED, "amplifies the effect of the feature it points to"),
        ("→", BLUE, "attenuates it"),
        ("⇢", TEXT_COLOUR, f"dashed: a weak trend (|ρ| under {weak_correlation:g})"),
        ("● →", GRAPH_COLOURS["black"], "black: two measures of the trend disagree"),
        ("● →", GREY, "no direction"),
    ]


def draw_graph(
    layout: FigureLayout,
    nodes: pd.DataFrame,
    edges: pd.DataFrame,
    labels: ReportLabels,
    weak_correlation: float,
) -> None:
    """Draw the interaction graph. `nodes` and `edges` must be sorted by descending `mean_abs`."""
    from matplotlib.patches import Circle, PathPatch, Polygon
    from matplotlib.path import Path

    (panel,) = layout.add_row(1)
    node_names = [
        fonts.wrap_text(format_node_label(node, labels), _MAX_LABEL_WIDTH, FONT_SIZE, 3)
        for node in nodes.itertuples()
    ]
    nodes_per_side = max(-(-len(nodes) // 2), 1)
    row_spacing = max(
        LINE_HEIGHT * max((node_name.count("\n") + 1 for node_name in node_names), default=1) + 2,
        17,
        min(240 / nodes_per_side, 60) if nodes_per_side < 9 else min(500 / nodes_per_side, 28),
    )
    panel.height, panel.legend = nodes_per_side * row_spacing + 10, build_graph_legend(weak_correlation)
    half_width = (FIGURE_WIDTH - 20) / 2
    panel.axes.set(xlim=(-half_width, half_width), ylim=(panel.height / 2, -panel.height / 2))
    panel.axes.set_axis_off()

    # A golden-ratio sequence distributes the large nodes, which have most edges, evenly along each side.
    k, side_signs = np.arange(len(nodes)) // 2, np.arange(len(nodes)) % 2 * 2 - 1
    side_ranks = pd.Series((0.618 * k + 0.5 + 0.15 * side_signs) % 1).groupby(side_signs).rank()
    y = row_spacing * (side_ranks - side_ranks.groupby(side_signs).transform("mean")).to_numpy()
    centres = np.column_stack(
        [side_signs * _LAYOUT_HALF_WIDTH * np.sqrt(1 - 0.9 * (2 * y / panel.height) ** 2), y]
    )
    effect_sizes = nodes["mean_abs"].to_numpy()
    radii = 2.2 + (min(row_spacing / 2, 13) - 2.8) * np.sqrt(
        effect_sizes / (effect_sizes.max(initial=0) or 1)
    )
    for centre, radius, node_name, colour in zip(centres, radii, node_names, nodes["colour"], strict=True):
        panel.axes.add_artist(
            Circle(centre, radius, facecolor=GRAPH_COLOURS[colour], edgecolor="white", lw=0.5, zorder=3)
        )
        x, text_alignment = (
            centre[0] + np.sign(centre[0]) * (radius + 3),
            "right" if centre[0] < 0 else "left",
        )
        panel.axes.text(x, centre[1], node_name, ha=text_alignment, va="center")

    index_by_feature = {node_name: i for i, node_name in enumerate(nodes["feature"])}
    for edge in edges[::-1].itertuples():
        source_index, target_index = index_by_feature[edge.source], index_by_feature[edge.target]
        line_width = 0.4 + 1.6 * edge.mean_abs / edges["mean_abs"].max()
        control_points, head_vertices = _compute_edge_geometry(
            centres[source_index],
            centres[target_index],
            radii[source_index],
            radii[target_index],
            4 + 1.5 * line_width,
        )
        patch_style = {"color": GRAPH_COLOURS[edge.colour], "alpha": 0.35 + 0.3 * line_width}
        line_style = (0, (4 / line_width, 2.5 / line_width)) if edge.dashed else "-"
        path = Path(control_points, [Path.MOVETO, Path.CURVE3, Path.CURVE3])
        panel.axes.add_artist(
            PathPatch(path, fill=False, linewidth=line_width, linestyle=line_style, **patch_style)
        )
        panel.axes.add_artist(Polygon(head_vertices, linewidth=0, **patch_style))


def format_node_label(node: tuple, labels: ReportLabels) -> str:
    """Return the label of `node`.

    The colours of a binary feature depend on its coding, so its label names the category coded as high.
    """
    feature_label, category = labels.get_label(node.feature), node.level  # type: ignore[attr-defined]
    return feature_label if pd.isna(category) else f"{feature_label} = {category}"


def _compute_edge_geometry(
    source_centre: FloatArray,
    target_centre: FloatArray,
    source_radius: float,
    target_radius: float,
    head_length: float,
) -> tuple[FloatArray, FloatArray]:
    """Return an edge's quadratic Bezier control points and arrowhead vertices, each of shape (3, 2)."""
    distance = np.linalg.norm(target_centre - source_centre)
    inward_offset = (
        -np.sign(source_centre[0]) * (30 + 0.25 * distance) if source_centre[0] * target_centre[0] > 0 else 0
    )
    control_point = (
        (source_centre + target_centre) / 2
        + (inward_offset, 0)
        + 9 * np.array([source_centre[1] - target_centre[1], target_centre[0] - source_centre[0]]) / distance
    )
    source_direction, target_direction = (
        (control_point - endpoint) / np.linalg.norm(control_point - endpoint)
        for endpoint in (source_centre, target_centre)
    )
    head_base, normal_offset = (
        target_centre + (target_radius + head_length) * target_direction,
        head_length / 2.4 * np.array([-target_direction[1], target_direction[0]]),
    )
    return np.array([source_centre + source_radius * source_direction, control_point, head_base]), np.array(
        [
            target_centre + target_radius * target_direction,
            head_base + normal_offset,
            head_base - normal_offset,
        ]
    )


def draw_edge_panels(
    layout: FigureLayout,
    source: Feature,
    target: Feature,
    main_effect: FloatArray,
    interaction_values: FloatArray,
    labels: ReportLabels,
) -> None:
    """Draw the four panels that derive the sign of the edge from `source` to `target`."""
    main_panel, interaction_panel, signed_panel, trend_panel = layout.add_grid(4, 2)
    signed_interaction = interaction_values * np.sign(main_effect)
    effects.draw_scatter(main_panel, target, main_effect, labels)
    effects.draw_coloured_scatter(interaction_panel, target, interaction_values, source, labels)
    effects.draw_coloured_scatter(signed_panel, target, signed_interaction, source, labels)
    effects.draw_scatter(trend_panel, source, signed_interaction, labels)
    main_panel.title, main_panel.y_label = "A. The main effect", labels.append_value_units("Main effect")
    interaction_panel.title, interaction_panel.y_label = (
        "B. The interaction",
        labels.append_value_units("Interaction"),
    )
    signed_panel.title, trend_panel.title = (
        "C. Times the sign of the main effect",
        "D. The trend: above zero amplifies",
    )
    main_panel.height = interaction_panel.height = signed_panel.height = trend_panel.height = 92
    signed_panel.y_label = trend_panel.y_label = labels.append_value_units("Signed")
