"""The document model of a report. All strings are plain text: the renderers never parse them as markup."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from shapward.reports.figures.layout import FigureLayout, render_figure


@dataclass(frozen=True)
class Text:
    text: str
    style: Literal["plain", "heading", "small", "alert"] = "plain"


@dataclass(frozen=True)
class BulletList:
    items: Sequence[str]


class MetricTile(NamedTuple):
    value: str
    label: str
    detail: str = ""


@dataclass(frozen=True)
class MetricGrid:
    items: Sequence[MetricTile]


class Finding(NamedTuple):
    evidence: str
    sentence: str


@dataclass(frozen=True)
class FindingList:
    items: Sequence[Finding]


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_column_count: int = 1
    """The number of leading text columns. The remaining columns are numeric."""


@dataclass(frozen=True, eq=False)
class Figure:
    name: str
    """Used in file names, so it must not contain user-supplied text."""
    caption: str
    draw: Callable[[FigureLayout], None]
    _image_cache: dict[str, bytes] = field(default_factory=dict, init=False, repr=False)

    @property
    def svg(self) -> bytes:
        return self.render_image("svg")

    def render_image(self, image_format: str) -> bytes:
        """Return the cached or newly rendered image in `image_format` ("svg" or "png").

        Drawing takes as long as encoding, so rendering a PNG also caches the SVG that the reports embed.
        """
        if image_format not in self._image_cache:
            self._image_cache.update(
                render_figure(
                    self.draw,
                    [
                        required_format
                        for required_format in dict.fromkeys(("svg", image_format))
                        if required_format not in self._image_cache
                    ],
                )
            )
        return self._image_cache[image_format]


@dataclass(frozen=True, eq=False)
class GraphBlock(Figure):
    """The interaction graph: a static figure in the PDF, and drawn from `build_data()` in a browser."""

    build_data: Callable[[], dict[str, Any]]


Block = Text | BulletList | MetricGrid | FindingList | Table | Figure


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Document:
    title: str
    subtitle: str
    sections: Sequence[Section]
    """The first section is the summary page."""

    @property
    def figures(self) -> list[Figure]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, Figure)]
