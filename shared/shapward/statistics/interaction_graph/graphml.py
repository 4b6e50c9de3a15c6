"""GraphML serialization of node and edge tables."""

import re
from typing import Any
from xml.etree import ElementTree

import pandas as pd

_GRAPHML_TYPE_BY_DTYPE_KIND = {"b": "boolean", "f": "double"}
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def to_graphml(nodes: pd.DataFrame, edges: pd.DataFrame) -> str:
    """Serialize `nodes` (id `feature`) and `edges` (`source`, `target`). Other columns are attributes."""
    root = ElementTree.Element("graphml", xmlns="http://graphml.graphdrawing.org/xmlns")
    graph = ElementTree.Element("graph", edgedefault="directed")
    for tag, table, id_columns in (
        ("node", nodes, {"id": "feature"}),
        ("edge", edges, {"source": "source", "target": "target"}),
    ):
        keys = {column: f"{tag}_{column}" for column in table if column not in id_columns.values()}
        for column, key in keys.items():
            attribute_type = _GRAPHML_TYPE_BY_DTYPE_KIND.get(table[column].dtype.kind, "string")
            ElementTree.SubElement(
                root, "key", {"id": key, "for": tag, "attr.name": column, "attr.type": attribute_type}
            )
        for row in table.to_dict("records"):
            element = ElementTree.SubElement(
                graph,
                tag,
                {attribute: _format_value(row[id_column]) for attribute, id_column in id_columns.items()},
            )
            for column, key in keys.items():
                if pd.notna(row[column]):
                    ElementTree.SubElement(element, "data", key=key).text = _format_value(row[column])
    root.append(graph)
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode()


def _format_value(value: Any) -> str:
    return (
        str(value).lower() if isinstance(value, bool) else _INVALID_XML_CHARACTERS.sub("\ufffd", str(value))
    )
