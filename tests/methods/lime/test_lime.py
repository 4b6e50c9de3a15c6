import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.special import expit
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression

import shapward
from shapward.methods.lime import neighbourhoods

SITE_EFFECTS = {"north": 0.0, "south": 2.0, "east": -1.0, "west": 0.5}


def make_normal_table(row_count=4000, feature_count=3, seed=0):
    rows = np.random.default_rng(seed).normal(size=(row_count, feature_count))
    return pd.DataFrame(
        (rows - rows.mean(axis=0)) / rows.std(axis=0), columns=[f"x{j}" for j in range(feature_count)]
    )


@pytest.fixture(scope="module")
def mixed_type_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "crp": rng.lognormal(size=400),
            "volume": 1.5e6 + 1e5 * rng.normal(size=400),
            "dose": 1e-6 * rng.normal(size=400),
            "sex": rng.integers(1, 3, 400),
            "flag": np.arange(400) == 3,
            "site": rng.choice(list(SITE_EFFECTS), 400, p=[0.5, 0.3, 0.15, 0.05]),
            "unused": rng.normal(size=400),
        }
    )
    table.loc[::5, "dose"] = np.nan
    table.loc[1::7, "site"] = None
    return table


SLOPES = pd.Series({"crp": 0.7, "volume": -2e-5, "dose": 3e6, "sex": 1.5, "flag": -4, "unused": 0})


def predict_additive(table):
    numeric_columns = table[SLOPES.index].astype(float).fillna({"dose": 1e-6})
    return numeric_columns @ SLOPES + table["site"].astype(object).map(SITE_EFFECTS).fillna(5).astype(float)


def predict_smooth(table):
    return table["x0"] + 0.5 * table["x1"] + 0.1 * table["x0"] ** 2


def predict_discontinuous(table):
    return 2 * (table["x0"] > 0) * table["x1"] + np.sin(2 * table["x2"])


def compute_expected_effects(model, rows, kernel_width):
    """Return the mean gradient, which equals the least-squares slope for normal draws (Stein's lemma)."""
    means, standard_deviation = (
        rows.to_numpy().T / (1 + kernel_width**2),
        kernel_width / np.hypot(1, kernel_width),
    )
    if model is predict_smooth:
        return np.column_stack([1 + 0.2 * means[0], 0.5 + 0 * means[0], 0 * means[0]])
    return np.column_stack(
        [
            2 * norm.pdf(0, means[0], standard_deviation) * means[1],
            2 * norm.sf(0, means[0], standard_deviation),
            2 * np.cos(2 * means[2]) * np.exp(-2 * standard_deviation**2),
        ]
    )


@pytest.mark.parametrize("kernel_width", [None, 0.5])
def test_recovers_linear_model_at_any_feature_scale(mixed_type_table, kernel_width):
    rows = mixed_type_table[:30]
    result = shapward.lime(predict_additive, rows, background=mixed_type_table, kernel_width=kernel_width)
    numeric_columns = mixed_type_table[SLOPES.index].astype(float)
    observed_mask = numeric_columns[:30].notna()
    scaled_errors = ((result.effects[SLOPES.index] - SLOPES) * numeric_columns.std())[observed_mask]
    assert scaled_errors.abs().max(axis=None) < 1e-6
    assert (result.r2 > 1 - 1e-6).all()
    assert list(result.fits.local_prediction) == pytest.approx(list(predict_additive(rows)))
    assert list(result.fits.intercept + result.values.sum(axis=1)) == pytest.approx(
        list(predict_additive(rows))
    )

    # The contributions of an additive model are its terms minus their means over the non-missing values.
    expected_values = (numeric_columns[:30].fillna({"dose": 1e-6}) - numeric_columns.mean()) * SLOPES
    expected_values["site"] = (
        rows.site.map(SITE_EFFECTS).fillna(5) - mixed_type_table.site.map(SITE_EFFECTS).mean()
    )
    np.testing.assert_allclose(result.values, expected_values[result.values.columns], atol=1e-6)


def test_explains_rows_outside_background_support(mixed_type_table):
    background = mixed_type_table.dropna().query("site != 'west'").assign(sex=1)
    rows = background[:3].assign(crp=[1e4, 1, 1], site=["north", "west", "north"], sex=[1, 1, 3])
    result = shapward.lime(predict_additive, rows, background=background)
    assert list(result.effects.crp) == pytest.approx([0.7] * 3)
    assert result.effects.site.iloc[1] == pytest.approx(0.5 - background.site.map(SITE_EFFECTS).mean())
    assert list(result.effects.sex) == pytest.approx([0, 0, 1.5])
    assert any("'sex'" in note for note in result.notes)


@pytest.mark.parametrize("model", [predict_smooth, predict_discontinuous])
@pytest.mark.parametrize(("kernel_width", "run_count"), [(1.3, 80), (0.4, 30)], ids=["shared", "per-row"])
def test_intervals_cover_closed_form_effects(model, kernel_width, run_count):
    background = make_normal_table(20_000)  # Large, so that clipping to its range is negligible.
    rows = background[:4]
    expected_effects = compute_expected_effects(model, rows, kernel_width)
    coverage_masks = []
    for seed in range(run_count):
        result = shapward.lime(
            model, rows, background=background, kernel_width=kernel_width, seed=seed, tolerance=0.05
        )
        coverage_masks.append(np.abs(result.effects - expected_effects) <= 1.96 * result.effect_errors)
    assert 0.91 < np.mean(coverage_masks) < 0.98


def test_r2_matches_closed_form():
    # For z ~ N(m, s²), a linear fit to z² has explained variance 4m²s² and residual variance 2s⁴.
    rows = pd.DataFrame({"x0": [0.0, 1.0, 2.5]})
    result = shapward.lime(
        lambda input_table: input_table["x0"] ** 2,
        rows,
        background=make_normal_table(feature_count=1),
        kernel_width=1,
        tolerance=0.005,
    )
    m, variance = rows.x0 / 2, 0.5
    assert list(result.r2) == pytest.approx(list(2 * m**2 / (2 * m**2 + variance)), abs=0.02)
    assert any("1 of 3 rows" in note or "2 of 3 rows" in note for note in result.notes)


def test_categorical_effects_match_weighted_least_squares():
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"a": rng.choice(list("pqr"), 300, p=[0.6, 0.3, 0.1]), "b": rng.integers(0, 2, 300)})

    def predict_outcome(input_table):
        return input_table["a"].astype(object).map({"p": 1.0, "q": -2.0, "r": 4.0}).astype(float) * (
            1 + 2 * input_table["b"]
        )

    rows = table.drop_duplicates()
    result = shapward.lime(predict_outcome, rows, background=table, tolerance=0.005)
    joint_frequencies = rows.a.map(table.a.value_counts()) * rows.b.map(table.b.value_counts())
    for row_label, row in rows.iterrows():
        sqrt_weights = np.sqrt(
            joint_frequencies * np.exp(-(rows != row).sum(axis=1) / (2 * 0.75**2 * 2))
        ).to_numpy()
        design_matrix = np.column_stack([rows.a == row.a, rows.b, np.ones(len(rows))])
        expected = np.linalg.lstsq(
            design_matrix * sqrt_weights[:, None], predict_outcome(rows) * sqrt_weights
        )[0][:2]
        assert (
            np.abs(result.effects.loc[row_label] - expected) < 4 * result.effect_errors.loc[row_label]
        ).all()


def test_shared_and_per_row_sampling_agree(mixed_type_table, monkeypatch):
    table = mixed_type_table.dropna().astype({"site": "category"})
    model = xgboost.XGBRegressor(n_estimators=20, max_depth=3, enable_categorical=True, n_jobs=1)
    model.fit(table, predict_additive(table) * table.sex)
    shared_result = shapward.lime(model, table[:12], background=table)
    monkeypatch.setattr(neighbourhoods, "MAX_VARIANCE_INFLATION", 0.5)
    per_row_result = shapward.lime(model, table[:12], background=table)
    z_scores = (shared_result.values - per_row_result.values) / np.hypot(
        shared_result.errors, per_row_result.errors
    )
    assert 0.6 < np.sqrt((z_scores**2).mean(axis=None)) < 1.4
    assert list(shared_result.r2) == pytest.approx(list(per_row_result.r2), abs=0.02)


def test_shared_sampling_reuses_predictions_across_rows():
    batch_sizes = []

    def predict_and_record(table):
        batch_sizes.append(len(table))
        return predict_smooth(table)

    table = make_normal_table(1000, 10)
    assert shapward.lime(predict_and_record, table, threads=1).converged
    assert sum(batch_sizes) < 50 * len(table)


def test_draws_stay_in_range_and_add_no_missing_values(mixed_type_table):
    def validate_and_predict(table):
        assert table["crp"].between(mixed_type_table.crp.min(), mixed_type_table.crp.max()).all()
        assert table["sex"].isin([1, 2]).all()
        assert table["volume"].notna().all()
        return np.log(table["crp"])

    assert (
        shapward.lime(validate_and_predict, mixed_type_table[:10], background=mixed_type_table).effects.crp
        > 0
    ).all()


def test_values_depend_on_seed_but_not_thread_count(mixed_type_table):
    def compute_values(**options):
        return shapward.lime(
            lambda input_table: predict_additive(input_table) ** 2,
            mixed_type_table[:40],
            background=mixed_type_table,
            **options,
        ).values

    assert compute_values(threads=1).equals(compute_values(threads=2))
    assert not compute_values(seed=1).equals(compute_values(seed=2))


def test_response_output_applies_inverse_link():
    table = make_normal_table(300)
    model = LogisticRegression().fit(table, table.x0 + table.x1 > np.sin(9 * table.x2))
    margin_result = shapward.lime(model, table[:5], background=table)
    response_result = shapward.lime(model, table[:5], background=table, output="response")
    np.testing.assert_allclose(margin_result.effects, model.coef_.repeat(5, axis=0), atol=1e-8)
    np.testing.assert_allclose(response_result.fits.prediction, expit(margin_result.fits.prediction))
    assert response_result.effects.x0.between(0.05, model.coef_[0, 0] / 4).all()


def test_reports_non_convergence_at_max_draws():
    result = shapward.lime(predict_discontinuous, make_normal_table(20), tolerance=1e-4, max_draws=20_000)
    assert not result.converged
    assert result.fits.draws.between(10_000, 20_000).all()
    assert any("max_draws" in note for note in result.notes)


def test_constant_model_has_zero_values():
    result = shapward.lime(lambda input_table: np.full(len(input_table), 0.1), make_normal_table(20))
    assert result.converged
    assert not result.values.any(axis=None)


def test_result_round_trips_through_save_and_load(mixed_type_table, tmp_path):
    rows = mixed_type_table[:20].set_axis(pd.Index([f"p{i}" for i in range(20)], name="patient"))
    result = shapward.lime(predict_additive, rows, background=mixed_type_table, by="site")
    result.save(tmp_path)
    loaded_result = shapward.load_result(tmp_path)
    for table_name in ("values", "errors", "effects", "effect_errors", "fits", "ranking"):
        pd.testing.assert_frame_equal(getattr(loaded_result, table_name), getattr(result, table_name))
    assert loaded_result.summary() == result.summary()
    assert "(missing)" in set(result.ranking.subgroup)


def test_rejects_invalid_inputs():
    table = make_normal_table(50)
    with pytest.raises(shapward.TableError, match="at least 2 rows"):
        shapward.lime(predict_smooth, table[:1])
    with pytest.raises(shapward.OptionError, match="groups"):
        shapward.lime(predict_smooth, table, groups=2)
    with pytest.raises(shapward.ShapwardError, match="'ward'"):
        shapward.lime(predict_smooth, table, by="ward")
    with pytest.raises(shapward.ModelError, match=r"missing|finite"):
        shapward.lime(lambda input_table: input_table["x0"].where(input_table["x0"].isin(table.x0)), table)


def test_fits_one_local_model_per_class(tmp_path):
    table = make_normal_table(300)
    model = LogisticRegression().fit(table, table.idxmax(axis=1))
    result = shapward.lime(model, table[:5], background=table)
    single_class_result = shapward.lime(model, table[:5], background=table, output_index=2)
    np.testing.assert_allclose(result.effects.iloc[0], model.coef_.ravel(), atol=1e-8)
    np.testing.assert_allclose(result.effects["x2"], single_class_result.effects, atol=1e-8)
    result.save(tmp_path)
    loaded_result = shapward.load_result(tmp_path)
    pd.testing.assert_frame_equal(loaded_result.values.reset_index(drop=True), result.values)
    assert list(loaded_result.r2) == ["x0", "x1", "x2"]
