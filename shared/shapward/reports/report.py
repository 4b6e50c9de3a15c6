"""The `Report` class, which renders a document and saves its files."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path

from shapward.errors import OptionError
from shapward.reports.document import Document
from shapward.reports.file_names import (
    HTML_FILE_NAME,
    PDF_FILE_NAME,
    get_figure_file_name,
    remove_report_files,
)
from shapward.reports.options import ReportOptions


@dataclass(frozen=True, repr=False)
class Report:
    document: Document

    def __repr__(self) -> str:
        return f"<Report: {self.document.title}, with {len(self.document.figures)} figures>"

    def html(self) -> str:
        """Render the report as a self-contained HTML page that makes no network requests."""
        from shapward.reports.html import to_html

        return to_html(self.document)

    def pdf(self) -> bytes:
        from shapward.reports.pdf import to_pdf

        return to_pdf(self.document)

    @property
    def files(self) -> list[str]:
        """The file names that `render` accepts: each figure as PNG and SVG, and the HTML and PDF reports."""
        return list(self._build_renderers())

    def render(self, name: str) -> bytes:
        return self._build_renderers()[name]()

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file if `path` ends in .html or .pdf; otherwise write all `files` into that directory."""
        path = Path(path).expanduser()
        if single_file_name := {".html": HTML_FILE_NAME, ".htm": HTML_FILE_NAME, ".pdf": PDF_FILE_NAME}.get(
            path.suffix.lower()
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.render(single_file_name))
            return
        if path.is_file() or path.suffix.lower() in (".docx", ".doc", ".png", ".svg", ".txt", ".md"):
            raise OptionError(f"path must be an .html file, a .pdf file or a directory, got {path.name!r}.")
        content_by_file = {file_name: self.render(file_name) for file_name in self.files}
        path.mkdir(parents=True, exist_ok=True)
        remove_report_files(path)
        for file_name, content in content_by_file.items():
            (path / file_name).write_bytes(content)

    def _build_renderers(self) -> dict[str, Callable[[], bytes]]:
        """Return a render function per file name. PNG precedes SVG, so that each figure is drawn once."""
        figure_renderers: dict[str, Callable[[], bytes]] = {
            get_figure_file_name(figure.name, image_format): partial(figure.render_image, image_format)
            for figure in self.document.figures
            for image_format in ("png", "svg")
        }
        return figure_renderers | {HTML_FILE_NAME: lambda: self.html().encode(), PDF_FILE_NAME: self.pdf}


def create_report(document: Document, options: ReportOptions) -> Report:
    sections = [section for section in document.sections if section.blocks]
    return Report(replace(document, title=options.title or document.title, sections=sections))
