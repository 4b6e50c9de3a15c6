"""Render a document as a self-contained HTML file."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from shapward.reports.document import Document
from shapward.reports.file_names import get_figure_file_name
from shapward.reports.formatting import EVIDENCE_LABELS

_SCRIPT_FILE_NAMES = ("downloads.js", "plots.js", "graph.js")


def to_html(document: Document) -> str:
    template_directory = files("shapward.reports") / "templates"
    script = "\n".join(
        (template_directory / file_name).read_text("utf-8") for file_name in _SCRIPT_FILE_NAMES
    )
    return _load_template().render(
        document=document,
        style=(template_directory / "report.css").read_text("utf-8"),
        script=script,
        script_hash=hashlib.sha256(script.encode()).digest(),
    )


@cache
def _load_template() -> Template:
    environment = Environment(
        loader=PackageLoader("shapward.reports"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["class_name"] = lambda block: type(block).__name__
    environment.globals.update(evidence=EVIDENCE_LABELS, figure_file=get_figure_file_name)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template("report.html.j2")
