"""Render a document as PDF. Text is passed to Typst as JSON, so it is never parsed as markup."""

import json
import tempfile
from importlib.resources import files
from pathlib import Path
from typing import Any

import typst

from shapward.reports import fonts
from shapward.reports.document import Block, Document, Figure
from shapward.reports.formatting import EVIDENCE_LABELS


def to_pdf(document: Document) -> bytes:
    sections = [
        {"title": section.title, "blocks": [_serialize_block(block) for block in section.blocks]}
        for section in document.sections
    ]
    document_fields = {"title": document.title, "subtitle": document.subtitle, "sections": sections}
    characters = "".join(sorted(set(json.dumps(document_fields, ensure_ascii=False))))
    required_fonts = fonts.find_required_fonts(characters)
    has_escaped_characters = any(
        not fonts.find_font(character) and not character.isspace() for character in characters
    )
    template_data = _escape_strings(document_fields) | {
        "evidence": EVIDENCE_LABELS,
        "families": [font.family for font in required_fonts],
        "footnote": fonts.ESCAPE_FOOTNOTE if has_escaped_characters else "",
    }
    with tempfile.TemporaryDirectory() as directory_name:
        build_directory = Path(directory_name)
        (build_directory / "report.typ").write_bytes(
            (files("shapward.reports") / "templates/report.typ").read_bytes()
        )
        (build_directory / "report.json").write_text(json.dumps(template_data), encoding="utf-8")
        for figure in document.figures:
            (build_directory / f"{figure.name}.svg").write_bytes(figure.svg)
        # Provide only these fonts, so that the output is identical on every machine.
        for i, path in enumerate(
            {*fonts.get_bundled_font_paths(), *(Path(font.path) for font in required_fonts)}
        ):
            (build_directory / f"font-{i}{path.suffix}").write_bytes(path.read_bytes())
        return typst.compile(
            str(build_directory / "report.typ"), font_paths=[directory_name], ignore_system_fonts=True
        )


def _serialize_block(block: Block) -> dict[str, Any]:
    if isinstance(block, Figure):
        return {"kind": "Figure", "name": block.name, "caption": block.caption}
    return {"kind": type(block).__name__, **vars(block)}


def _escape_strings(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() and value.isprintable() else fonts.escape_unprintable(value)
    if isinstance(value, dict):
        return {key: _escape_strings(item) for key, item in value.items()}
    return [_escape_strings(item) for item in value] if isinstance(value, list | tuple) else value
