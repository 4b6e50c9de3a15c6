"""SPSS and Stata value labels, stored as {label: code}, or {label: [codes]} if codes share it."""

from collections.abc import Mapping
from typing import Any


def group_codes_by_label(label_by_code: Mapping[Any, str]) -> dict[str, Any]:
    codes_by_label: dict[str, list[Any]] = {}
    for code, label in label_by_code.items():
        codes_by_label.setdefault(label, []).append(code)
    return {label: codes if len(codes) > 1 else codes[0] for label, codes in codes_by_label.items()}


def index_labels_by_code(value_labels: Mapping[str, Any]) -> dict[Any, str]:
    return {
        code: label
        for label, codes in value_labels.items()
        for code in (codes if isinstance(codes, list) else [codes])
    }
