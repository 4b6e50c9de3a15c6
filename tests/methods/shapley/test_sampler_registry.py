"""Tests that one module and one registry entry are sufficient to add a sampler."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

SLOPES = np.array([2.0, -1.0, 0.5, 0.0])
DESCRIPTION = "independent draws from the background"

# The options read the registry when they are imported, so the entry is added in a new process.
SCRIPT = f"""
import sys
from pathlib import Path

from shapward.games.samplers.registry import APPROACHES, Approach

factory = "tests.methods.shapley.independent_sampler:IndependentFactory"
APPROACHES["independent"] = Approach(factory, {DESCRIPTION!r})
import shapward.registry

assert "numpy" not in sys.modules

import pandas as pd

directory = Path(sys.argv[1])
table = pd.read_parquet(directory / "table.parquet")
features = table.drop(columns="y")
model = shapward.load_model(lambda rows: rows.to_numpy() @ {SLOPES.tolist()}, features=list(features))
options = dict(method="conditional", approach="independent", tolerance=0.01)
results = dict(shapley=shapward.shapley(model, features[:30], background=features, **options))
for estimator in ("permutation", "regression"):
    results[estimator] = shapward.sage(model, table, outcome="y", estimator=estimator, **options)
for name, result in results.items():
    assert result.converged
    result.values.to_csv(directory / f"{{name}}.csv")
    result.report(directory / f"{{name}}.html")
"""


@pytest.fixture(scope="module")
def table():
    """Return strongly correlated features, for which the built-in approaches give different values."""
    rng = np.random.default_rng(0)
    features = rng.normal(size=(400, 4)) + rng.normal(size=(400, 1))
    return pd.DataFrame(features, columns=list("abcd")).assign(y=features @ SLOPES + rng.normal(size=400))


@pytest.fixture(scope="module")
def output_directory(table, tmp_path_factory):
    directory = tmp_path_factory.mktemp("independent")
    table.to_parquet(directory / "table.parquet")
    subprocess.run([sys.executable, "-c", SCRIPT, directory], cwd=Path(__file__).parents[3], check=True)
    return directory


def compute_contributions(table):
    features = table.drop(columns="y")
    return ((features - features.mean()) * SLOPES).to_numpy()


def test_shapley_values_equal_the_closed_form(table, output_directory):
    values = pd.read_csv(output_directory / "shapley.csv", index_col=0)
    np.testing.assert_allclose(values, compute_contributions(table)[:30], atol=0.06)


@pytest.mark.parametrize("estimator", ["permutation", "regression"])
def test_sage_values_equal_the_closed_form(table, output_directory, estimator):
    # With contributions c and residual r = y - E f, v(S) = E[2 r c_S - c_S^2].
    # The Shapley value splits each cross term equally between its two features.
    contributions = compute_contributions(table)
    residuals = table.y.to_numpy() - table.drop(columns="y").mean() @ SLOPES
    expected = (contributions * (2 * residuals - contributions.sum(axis=1))[:, None]).mean(axis=0)
    values = pd.read_csv(output_directory / f"{estimator}.csv", index_col=0).squeeze()
    np.testing.assert_allclose(values[list("abcd")], expected, atol=0.12)


@pytest.mark.parametrize("result_name", ["shapley", "permutation"])
def test_the_report_contains_the_description(output_directory, result_name):
    html = (output_directory / f"{result_name}.html").read_text(encoding="utf-8")
    assert f"using {DESCRIPTION}" in html
