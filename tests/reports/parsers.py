"""Text extraction from the HTML, SVG and PDF files of a report."""

import base64
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

from tests.conftest import require_dependency


class ReportParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.images, self._text_fragments, self.graph_data = [], [], [], None
        self._current_element_type = None
        self.feed(html)
        self.text = " ".join(" ".join(self._text_fragments).split())

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.append(tag)
        self._current_element_type = attributes.get("type") or tag
        if tag == "img":
            self.images.append(base64.b64decode(attributes["src"].partition(",")[2]))

    def handle_endtag(self, tag):
        self._current_element_type = None

    def handle_data(self, data):
        if self._current_element_type == "application/json":
            self.graph_data = json.loads(data)
        elif self._current_element_type not in ("script", "style"):
            self._text_fragments.append(data)


def extract_svg_texts(svg):
    return [node.text or "" for node in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")]


def extract_pdf_pages(pdf):
    require_dependency(shutil.which("pdftotext"), "needs pdftotext, from poppler-utils")
    text = subprocess.run(["pdftotext", "-raw", "-", "-"], input=pdf, capture_output=True, check=True).stdout
    return [re.sub(r"\s+", " ", page) for page in text.decode().split("\f")[:-1]]
