"""Shapley values, SAGE and statistical tests for tabular models.

Public names are imported lazily, so that importing the package (and `shapward --help`) is fast.
Type checkers read `__init__.pyi`, which `make stub` generates.
"""

from importlib import import_module
from typing import Any

_MODULE_BY_NAME = {
    "LimitError": "shapward.errors",
    "ModelError": "shapward.errors",
    "OptionError": "shapward.errors",
    "ServiceError": "shapward.errors",
    "ShapwardError": "shapward.errors",
    "TableError": "shapward.errors",
    "Client": "shapward.client",
    "brain_groups": "shapward.groups.brain_regions",
    "cluster_groups": "shapward.groups.clusters",
    "load_model": "shapward.models",
    "load_result": "shapward.registry",
    "read_table": "shapward.tables",
    "simulate_cohort": "shapward.datasets.simulated_cohort",
}
"""Public names other than the methods, which `registry.METHODS` lists."""


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    if not name.startswith("_") and (method := import_module("shapward.registry").METHODS.get(name)):
        return method.import_function()
    raise AttributeError(f"module 'shapward' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_MODULE_BY_NAME, *import_module("shapward.registry").METHODS])
