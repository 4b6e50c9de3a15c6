"""The names of a report's files."""

import re
from pathlib import Path

HTML_FILE_NAME, PDF_FILE_NAME = "report.html", "report.pdf"
_FIGURE_FILE_PATTERN = re.compile(
    r"figure-(agreement|arrow|beeswarm|calibration|dependence|feature|graph|ranking|ranks|sage|selection|"
    r"validity|waterfall)(-[a-z0-9-]+)?\.(svg|png)"
)
"""Lists the figure names explicitly, so that an unrelated file such as `figure-1.png` never matches."""


def get_figure_file_name(figure_name: str, suffix: str) -> str:
    return f"figure-{figure_name}.{suffix}"


WATERFALL_FILE_NAMES = [get_figure_file_name("waterfall", suffix) for suffix in ("svg", "png")]


def is_report_file(file_name: str) -> bool:
    return file_name in (HTML_FILE_NAME, PDF_FILE_NAME) or bool(_FIGURE_FILE_PATTERN.fullmatch(file_name))


def remove_report_files(directory: Path) -> None:
    """Delete the report files in `directory`: a stale file may contain an individual subject's data."""
    for path in directory.iterdir():
        if is_report_file(path.name):
            path.unlink()
