"""Figure layout as rows of panels. Label wrapping and margins are computed from measured text widths.

matplotlib's layout engines would draw each figure three times and cannot wrap text. Lengths are in points.
"""

import io
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shapward.reports import fonts
from shapward.reports.figures.colours import GREY, TEXT_COLOUR

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FIGURE_WIDTH = 493
"""The text width of an A4 page, in points."""
FONT_SIZE, LINE_HEIGHT = 7.5, 9.5
_MIN_FONT_SIZE = 6
_PANEL_SPACING = 12
_SAVEFIG_OPTIONS: dict[str, dict[str, Any]] = {
    "svg": {"dpi": 160, "metadata": {"Date": None}},
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 2}},
}

MATPLOTLIB_STYLE = {
    "font.family": fonts.DEFAULT_FAMILY,
    "font.size": FONT_SIZE,
    "text.parse_math": False,
    "text.color": TEXT_COLOUR,
    "axes.labelcolor": TEXT_COLOUR,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": FONT_SIZE,
    "axes.titlepad": 5,
    "axes.titley": 1.0,
    "svg.fonttype": "none",
    "svg.hashsalt": "shapward",
    **{
        f"{axis}tick.{key}": value
        for axis in "xy"
        for key, value in (("color", GREY), ("labelcolor", TEXT_COLOUR))
    },
}
_RENDER_LOCK = threading.Lock()
"""Serializes rendering, because matplotlib's rcParams are global."""

Legend = Sequence[tuple[str, str, str]]
"""Legend entries as (symbol, colour, label)."""


@dataclass
class Panel:
    axes: "Axes"
    title: str = ""
    x_label: str = ""
    y_label: str = ""
    row_labels: Sequence[str] = ()
    """Tick labels of the y axis, for y = 0, 1, 2, ... from the top."""
    category_labels: Sequence[str] = ()
    """Tick labels of the x axis, for x = 0, 1, 2, ..."""
    legend: Legend = field(default_factory=list)
    height: float = 115

    def hide_axes(self) -> None:
        self.axes.set_axis_off()
        self.height = 1


class FigureLayout:
    def __init__(self) -> None:
        from matplotlib.figure import Figure

        self.figure = Figure()
        self._panel_rows: list[list[Panel]] = []

    def add_row(self, panel_count: int) -> list[Panel]:
        self._panel_rows.append([Panel(self.figure.add_axes((0, 0, 1, 1))) for _ in range(panel_count)])
        return self._panel_rows[-1]

    def add_grid(self, panel_count: int, column_count: int) -> list[Panel]:
        panels = [panel for _ in range(0, panel_count, column_count) for panel in self.add_row(column_count)]
        for unused_panel in panels[panel_count:]:
            unused_panel.hide_axes()
        return panels[:panel_count]

    def apply_layout(self) -> None:
        """Position all panels and legends from the top down, and set the figure size."""
        from matplotlib.text import Text
        from matplotlib.transforms import Affine2D

        axes_boxes, legend_texts, y_offset = [], list[tuple[float, float, str, str]](), 4.0
        for panel_row in self._panel_rows:
            available_width = FIGURE_WIDTH / len(panel_row)
            tick_label_widths = [_set_y_tick_labels(panel, available_width) for panel in panel_row]
            axes_height = max(panel.height for panel in panel_row)
            left_margins = [
                tick_label_width + _set_y_label(panel, tick_label_width, axes_height)
                for panel, tick_label_width in zip(panel_row, tick_label_widths, strict=True)
            ]
            axes_widths = [available_width - left_offset - _PANEL_SPACING - 4 for left_offset in left_margins]
            y_offset += max(
                _set_title(panel, axes_width)
                for panel, axes_width in zip(panel_row, axes_widths, strict=True)
            )
            panel_bottoms = []
            for i, (panel, left_offset, axes_width) in enumerate(
                zip(panel_row, left_margins, axes_widths, strict=True)
            ):
                axes_boxes.append(
                    (
                        panel.axes,
                        i * available_width + left_offset,
                        y_offset + axes_height,
                        axes_width,
                        axes_height,
                    )
                )
                legend_top = y_offset + axes_height + _set_x_label(panel, axes_width, axes_height)
                panel_bottoms.append(
                    _lay_out_legend(
                        panel.legend,
                        legend_texts,
                        i * available_width + 4,
                        legend_top,
                        available_width - _PANEL_SPACING,
                    )
                )
            y_offset = max(panel_bottoms) + 6
        self.figure.set_size_inches(FIGURE_WIDTH / 72, y_offset / 72)
        for axes, left_offset, bottom, axes_width, axes_height in axes_boxes:
            axes.set_position(
                (
                    left_offset / FIGURE_WIDTH,
                    1 - bottom / y_offset,
                    axes_width / FIGURE_WIDTH,
                    axes_height / y_offset,
                )
            )
        point_transform = (
            Affine2D().scale(1 / FIGURE_WIDTH, -1 / y_offset).translate(0, 1) + self.figure.transFigure
        )
        for x, y, text, colour in legend_texts:
            self.figure.text(x, y, text, color=colour, transform=point_transform)
        for label in self.figure.findobj(Text):
            if not label.get_text().isascii():
                label.set_fontfamily([font.family for font in fonts.find_required_fonts(label.get_text())])


def render_figure(
    draw_function: Callable[[FigureLayout], None], image_formats: Sequence[str]
) -> dict[str, bytes]:
    """Call `draw_function` once and return the encoded figure for each of `image_formats`."""
    from matplotlib import style

    with _RENDER_LOCK, style.context(["default", MATPLOTLIB_STYLE]):
        draw_function(layout := FigureLayout())
        layout.apply_layout()
        return {image_format: _encode_figure(layout, image_format) for image_format in image_formats}


def _encode_figure(layout: FigureLayout, image_format: str) -> bytes:
    layout.figure.savefig(buffer := io.BytesIO(), format=image_format, **_SAVEFIG_OPTIONS[image_format])
    if image_format == "png":
        return buffer.getvalue()
    # Add sans-serif fallbacks: a browser without the default font would use a serif font.
    quoted_family = f"'{fonts.DEFAULT_FAMILY}'".encode()
    return buffer.getvalue().replace(quoted_family, quoted_family + b", Verdana, sans-serif")


def _format_tick(value: float, _: Any = None) -> str:
    return f"{value + 0.0:,.9g}".replace("-", "−")


def _configure_numeric_ticks(axis: Any, max_ticks: int) -> list[str]:
    from matplotlib.ticker import AutoLocator, MaxNLocator

    if isinstance(axis.get_major_locator(), AutoLocator):
        axis.set_major_locator(MaxNLocator(max_ticks, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(_format_tick)
    return [_format_tick(value) for value in axis.get_majorticklocs()]


def _count_lines(text: str) -> int:
    return text.count("\n") + 1 if text else 0


def _set_y_tick_labels(panel: Panel, available_width: float) -> float:
    """Set the y tick labels of `panel` and return their width in points."""
    axes = panel.axes
    if not axes.axison:
        return 0
    if not panel.row_labels:
        return (
            max(
                fonts.measure_text_width(label, FONT_SIZE)
                for label in _configure_numeric_ticks(axes.yaxis, 5)
            )
            + 10
        )
    wrapped_labels = [
        fonts.wrap_text(row_label, 0.42 * available_width, FONT_SIZE) for row_label in panel.row_labels
    ]
    axes.set_yticks(range(len(wrapped_labels)), wrapped_labels)
    axes.set_ylim(len(wrapped_labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    panel.height = max(
        panel.height, len(wrapped_labels) * (LINE_HEIGHT * max(map(_count_lines, wrapped_labels)) + 3)
    )
    return max(fonts.measure_text_width(row_label, FONT_SIZE) for row_label in wrapped_labels) + 8


def _set_y_label(panel: Panel, tick_label_width: float, axes_height: float) -> float:
    from matplotlib.transforms import offset_copy

    axes, text = panel.axes, fonts.wrap_text(panel.y_label, axes_height + 20, FONT_SIZE)
    axes.set_ylabel(text)
    axes.yaxis.set_label_coords(
        0, 0.5, offset_copy(axes.transAxes, axes.get_figure(root=True), -tick_label_width, 0, "points")
    )
    return LINE_HEIGHT * _count_lines(text) + 4


def _set_title(panel: Panel, axes_width: float) -> float:
    text = fonts.wrap_text(panel.title, axes_width, FONT_SIZE)
    panel.axes.set_title(text, loc="left")
    return LINE_HEIGHT * _count_lines(text) + 6


def _set_x_label(panel: Panel, axes_width: float, axes_height: float) -> float:
    """Set the x tick labels and the x axis label of `panel`, and return their height in points."""
    axes, tick_label_height = panel.axes, LINE_HEIGHT + 9
    if not axes.axison:
        return 0
    if panel.category_labels:
        tick_label_height = 9 + _set_category_labels(panel, axes_width / len(panel.category_labels) - 2)
    else:
        max_label_width = max(
            fonts.measure_text_width(label, FONT_SIZE) for label in _configure_numeric_ticks(axes.xaxis, 6)
        )
        if (max_ticks := int(axes_width / (max_label_width + 8))) < 6 and axes.get_xscale() == "linear":
            axes.locator_params(axis="x", nbins=max(max_ticks, 2))
    axes.set_xlabel(text := fonts.wrap_text(panel.x_label, axes_width + _PANEL_SPACING, FONT_SIZE))
    axes.xaxis.set_label_coords(0.5, -tick_label_height / axes_height)
    return tick_label_height + LINE_HEIGHT * _count_lines(text)


def _set_category_labels(panel: Panel, category_width: float) -> float:
    """Set the category tick labels of `panel` and return their height in points.

    To avoid line breaks inside a word, reduce the font size or, below `_MIN_FONT_SIZE`, rotate the labels.
    """
    tokens = [
        token
        for category_label in panel.category_labels
        for token in re.split("(?<=[ _/-])", fonts.escape_unprintable(category_label))
    ]
    font_size = min(
        FONT_SIZE,
        0.99 * category_width / max(fonts.measure_text_width(token.strip(), 1) or 1 for token in tokens),
    )
    if is_rotated := font_size < _MIN_FONT_SIZE:
        font_size, max_lines = FONT_SIZE, int(min(max(category_width // LINE_HEIGHT, 1), 3))
        wrapped_labels = [
            fonts.wrap_text(category_label, 80 if max_lines > 1 else 150, font_size, max_lines)
            for category_label in panel.category_labels
        ]
    else:
        wrapped_labels = [
            fonts.wrap_text(category_label, category_width, font_size, 6)
            for category_label in panel.category_labels
        ]
    panel.axes.set_xticks(
        range(len(wrapped_labels)), wrapped_labels, rotation=90 * is_rotated, size=font_size
    )
    panel.axes.set_xlim(-0.5, len(wrapped_labels) - 0.5)
    return max(
        fonts.measure_text_width(category_label, font_size)
        if is_rotated
        else LINE_HEIGHT * _count_lines(category_label)
        for category_label in wrapped_labels
    )


def _lay_out_legend(
    legend: Legend,
    legend_texts: list[tuple[float, float, str, str]],
    left: float,
    top: float,
    available_width: float,
) -> float:
    """Append the line-wrapped entries of `legend` to `legend_texts`, and return the bottom y offset."""
    x = available_width
    fits_on_one_line = (
        sum(
            fonts.measure_text_width(fonts.escape_unprintable(f"{symbol} {entry_label}"), FONT_SIZE) + 9
            for symbol, _, entry_label in legend
        )
        < available_width
    )
    for symbol, colour, entry_label in legend:
        indent = fonts.measure_text_width(symbol, FONT_SIZE) + 3 if symbol else 0
        for i, line in enumerate(
            fonts.wrap_text(entry_label, available_width - indent, FONT_SIZE).split("\n")
        ):
            if i or x + indent + fonts.measure_text_width(line, FONT_SIZE) > available_width:
                x, top = 0, top + LINE_HEIGHT + 1.5
            legend_texts += [
                (left + x, top, "" if i else symbol, colour),
                (left + x + indent, top, line, TEXT_COLOUR),
            ]
            x += indent + fonts.measure_text_width(line, FONT_SIZE) + 9
        if (
            not symbol and not fits_on_one_line
        ):  # The title of a multi-line legend is followed by a line break.
            x = available_width
    return top + 3 * bool(legend)
