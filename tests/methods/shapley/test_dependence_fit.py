"""`approach="auto"` and `"mixture"` against populations whose conditional distributions are known."""

import itertools

import numpy as np
import pandas as pd
import pytest

import shapward
from shapward.execution.runner import run_computation
from shapward.games.evaluators import PredictionFunction
from shapward.games.prediction_game import PredictionGame
from shapward.methods.model_inputs import build_model_inputs
from shapward.methods.shapley.options import ShapleyOptions
from tests.methods.shapley import populations
from tests.methods.shapley.oracles import compute_relative_error, make_correlated_table

NON_GAUSSIAN_POPULATIONS = ("subpopulations", "curved", "burr", "mixed")


def compute_conditional_values(model, data, background, **options):
    return shapward.shapley(model, data, background=background, method="conditional", **options)


def get_chosen_approach(result):
    return result.dependence_fit.query("chosen")["approach"].item()


def compute_coverage(result, expected):
    return np.mean(np.abs(result.values - expected).to_numpy() <= 1.96 * result.total_errors.to_numpy())


def read_reference_inputs(shared_directory, name):
    directory = shared_directory / "reference" / "populations" / name
    return (
        directory / "model.json",
        pd.read_csv(directory / "data.csv"),
        pd.read_csv(directory / "background.csv"),
    )


def test_reference_populations_meet_the_error_and_coverage_targets(shared_directory):
    errors, coverages = {}, {}
    for name in (*NON_GAUSSIAN_POPULATIONS, "gaussian"):
        inputs = read_reference_inputs(shared_directory, name)
        expected = pd.read_csv(inputs[0].with_name("expected.csv"))
        result = compute_conditional_values(*inputs)
        errors[name] = compute_relative_error(result.values, expected.to_numpy())
        coverages[name] = compute_coverage(result, expected)
    published_values = compute_conditional_values(*inputs, approach="gaussian").values

    assert errors.pop("gaussian") <= compute_relative_error(published_values, expected.to_numpy()) + 0.015
    assert np.mean(list(errors.values())) <= 0.10
    assert max(errors.values()) <= 0.14
    assert min(coverages.values()) >= 0.8
    assert np.mean(list(coverages.values())) <= 0.99


@pytest.mark.parametrize(("name", "max_msev"), [("bike", 1.04e6), ("metabolic", 3.96)])
def test_msev_on_real_data(shared_directory, name, max_msev):
    inputs = build_model_inputs(*read_reference_inputs(shared_directory, name))
    prediction_function = PredictionFunction(inputs.model, [0], False)
    game = PredictionGame(
        prediction_function,
        inputs.background,
        inputs.players.player_of_feature,
        ShapleyOptions(method="conditional"),
    )
    game.dependence_fit = run_computation(game.create_fit_computation(), 1, None)
    coalitions = np.array(list(itertools.product([False, True], repeat=len(game.active_players))))[1:-1]

    values = game.evaluate_coalitions(np.tile(coalitions, (8, 1)), inputs.rows, np.random.default_rng(0))

    residuals = prediction_function(inputs.rows) - values.reshape(2, 4, len(coalitions), -1, 1).mean(axis=1)
    assert (residuals[0] * residuals[1]).mean() <= max_msev


@pytest.mark.parametrize(
    ("kind", "approach", "max_error"),
    [
        ("gaussian", "copula", 0.07),
        ("curved", "mixture", 0.16),
        ("missing", "mixture", 0.11),
        ("rare-levels", "mixture", 0.2),
    ],
)
def test_auto_selects_an_accurate_approach(kind, approach, max_error):
    case = populations.create_case(kind, 8)

    result = compute_conditional_values(case.model, case.data, case.draw_background(2000), tolerance=0.04)

    assert get_chosen_approach(result) == approach
    assert compute_relative_error(result.values, case.expected.to_numpy()) < max_error
    assert compute_coverage(result, case.expected) >= 0.8
    assert (result.total_errors >= result.errors).all(axis=None)


def compute_rare_category_error(category_count, seed):
    rng, is_rare = np.random.default_rng(seed), np.arange(3000) < 30
    diagnoses = np.where(is_rare, 0, rng.integers(1, category_count, len(is_rare)))
    table = pd.DataFrame(
        {"diagnosis": [f"code {code}" for code in diagnoses], "marker": rng.normal(5.0 * is_rare)}
    )
    result = compute_conditional_values(lambda rows: rows["diagnosis"].eq("code 0") * 1.0, table[:30], table)
    odds = 0.01 / 0.99 * np.exp(5 * table["marker"][:30] - 12.5)
    marker_values = (odds / (1 + odds) - 0.01).to_numpy() / 2
    return compute_relative_error(result.values, np.c_[0.99 - marker_values, marker_values])


@pytest.mark.parametrize("category_count", [3, 50])
def test_rare_category_with_distant_rows_matches_bayes_rule(category_count):
    # One sample's error depends on the few rare rows that fall near the decision boundary.
    assert np.mean([compute_rare_category_error(category_count, seed) for seed in range(4)]) < 0.08


@pytest.fixture(scope="module")
def parabola():
    """Return a table in which `square` is a function of `x`, although the two are uncorrelated."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, 1000)
    return pd.DataFrame({"x": x, "square": x**2 + 0.05 * rng.normal(size=len(x))})


def get_square(rows):
    return rows["square"]


def test_sage_credits_a_nonlinear_proxy(parabola, tmp_path):
    model = shapward.load_model(get_square, features=["x", "square"])
    table = parabola.assign(y=parabola["square"])

    result = shapward.sage(model, table, outcome="y", method="conditional")
    result.save(tmp_path)

    # Either feature alone removes all of the loss, so each gets half of it.
    np.testing.assert_allclose(result.values, table["y"].var() / 2, rtol=0.05)
    assert get_chosen_approach(shapward.load_result(tmp_path)) == "mixture"


def test_result_saves_and_reports_the_fit(parabola, tmp_path):
    result = compute_conditional_values(get_square, parabola[:20], parabola)
    result.save(tmp_path)

    loaded = shapward.load_result(tmp_path)

    np.testing.assert_array_equal(loaded.total_errors, result.total_errors)
    pd.testing.assert_frame_equal(loaded.dependence_fit, result.dependence_fit)
    relative_error = np.linalg.norm(result.total_errors) / np.linalg.norm(result.values)
    html = loaded.report().html()
    assert f"uncertain by about {relative_error:.0%}" in html
    assert "a Bayesian mixture model, chosen from 2 candidates" in html


def test_values_do_not_depend_on_units_or_threads():
    case = populations.create_case("subpopulations", 8)
    table = case.draw_background(300)[["x0", "x1", "x2"]]

    def compute_values(scales, offset, threads):
        rows = table * scales + offset
        return compute_conditional_values(
            lambda rows: ((rows - offset) / scales).sum(axis=1),
            rows[:10],
            rows,
            approach="mixture",
            threads=threads,
        )

    results = [compute_values(1, 0, 1), compute_values(1, 0, 2), compute_values([1e-3, 1, 1e6], 100, 1)]

    pd.testing.assert_frame_equal(results[0].values, results[1].values, check_exact=True)
    assert compute_relative_error(results[2].values, results[0].values.to_numpy()) < 0.05


DEGENERATE_TABLES = {
    "ten rows": lambda table: table[:10],
    "one column": lambda table: table[["x0"]],
    "constant and duplicated": lambda table: table.assign(x1=3.0, x2=table["x0"]),
    "all constant": lambda table: table * 0,
    "empty and nearly empty": lambda table: table.assign(x1=np.nan, x2=table["x2"].where(table.index < 3)),
    "all binary": lambda table: (table > 0) * 1.0,
    "outlier": lambda table: table.assign(x1=table["x1"].mask(table.index == 1, 1e12)),
    "more columns than rows": lambda _: make_correlated_table(0, 30, 60),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", DEGENERATE_TABLES)
def test_mixture_accepts_degenerate_backgrounds(name):
    table = DEGENERATE_TABLES[name](make_correlated_table(0, 120, 3))

    def predict(rows):
        return np.tanh(rows.fillna(0)).sum(axis=1)

    result = compute_conditional_values(predict, table[:3], table, approach="mixture", tolerance=0.3)

    np.testing.assert_allclose(result.values.sum(axis=1) + result.base_value, predict(table[:3]), atol=1e-9)
    assert np.isfinite(result.total_errors).all(axis=None)
