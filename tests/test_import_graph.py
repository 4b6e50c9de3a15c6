"""The import graph has no cycle. `lint-imports` checks the layers; this checks the modules within them."""

import tomllib
from pathlib import Path

import grimp
import networkx as nx

PYPROJECT_PATH = Path(__file__).parents[1] / "pyproject.toml"


def test_import_graph_is_acyclic():
    root_packages = tomllib.loads(PYPROJECT_PATH.read_text())["tool"]["importlinter"]["root_packages"]
    # grimp includes imports inside functions and under TYPE_CHECKING.
    imports = grimp.build_graph(*root_packages, cache_dir=None)
    graph = nx.DiGraph({name: imports.find_modules_directly_imported_by(name) for name in imports.modules})
    assert graph.has_edge("shapward.methods.shapley.api", "shapward.games.prediction_game")
    assert [cycle for cycle in nx.strongly_connected_components(graph) if len(cycle) > 1] == []
