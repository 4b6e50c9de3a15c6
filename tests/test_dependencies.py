"""Every directly imported third-party package is declared in pyproject.toml."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
PYPROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
FIRST_PARTY_MODULES = {*PYPROJECT["tool"]["importlinter"]["root_packages"], "benchmarks", "scripts", "tests"}
# The `bench` group is not installed for tests, so metadata cannot resolve these module names.
BENCHMARK_DISTRIBUTIONS = {"clesh": ["cle-sh"], "sage": ["sage-importance"], "woodelf": ["woodelf-explainer"]}


def find_imported_modules(path):
    """Yield the top-level name of each absolute import, including imports inside functions."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


@pytest.fixture(scope="module")
def distributions_by_module():
    return packages_distributions() | BENCHMARK_DISTRIBUTIONS


@pytest.mark.parametrize(
    ("directories", "additional_requirements"),
    [
        (["services", "shared", "workers"], PYPROJECT["project"]["optional-dependencies"]["shap"]),
        (["scripts", "tests"], PYPROJECT["dependency-groups"]["dev"]),
        (["benchmarks"], PYPROJECT["dependency-groups"]["bench"]),
    ],
    ids=["runtime", "dev", "bench"],
)
def test_imported_packages_are_declared(directories, additional_requirements, distributions_by_module):
    requirements = PYPROJECT["project"]["dependencies"] + additional_requirements
    declared_distributions = {
        canonicalize_name(Requirement(requirement).name) for requirement in requirements
    }
    importer_by_module = {
        module: str(path.relative_to(REPOSITORY_ROOT))
        for directory in directories
        for path in (REPOSITORY_ROOT / directory).rglob("*.py")
        for module in find_imported_modules(path)
        if module not in sys.stdlib_module_names and module not in FIRST_PARTY_MODULES
    }
    assert "numpy" in importer_by_module
    undeclared_imports = {
        module: importer
        for module, importer in importer_by_module.items()
        if declared_distributions.isdisjoint(
            map(canonicalize_name, distributions_by_module.get(module, [module]))
        )
    }
    assert not undeclared_imports, f"Imported but not declared in pyproject.toml: {undeclared_imports}"
