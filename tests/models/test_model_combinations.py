"""Base value plus values equals the library's own prediction, or the call is refused.

Every call counts, including one that is refused because it omits an option that the manual requires.
"""

from itertools import count

import numpy as np
import pytest

from shapward import ShapwardError, load_model, shapley
from shapward.client.export_verification import check_export
from shapward.models import export_model
from tests.models import combinations

MODEL_COUNTS = {
    combinations.fit_xgboost: 26,
    combinations.fit_lightgbm: 26,
    combinations.fit_catboost: 22,
    combinations.fit_sklearn_estimator: 14,
    combinations.fit_sklearn_pipeline: 32,
    combinations.fit_onnx: 20,
}
SEED = 1
BACKGROUND_ROW_COUNT = 3
SAMPLED_ROW_COUNT = 16
"""The explained rows for a booster's response, which takes far longer per row than its margin."""
MAX_REJECTED_DRAW_COUNT = 20


def generate_fitted_models(fit_model, model_count, directory):
    """Yield the settings and the model of `model_count` distinct draws that the library itself accepts."""
    seen_settings = set()
    for draw_index in count():
        assert draw_index < model_count + MAX_REJECTED_DRAW_COUNT, f"{fit_model.__name__} rejects most draws"
        sampler = combinations.Sampler([SEED, draw_index, *fit_model.__name__.encode()])
        try:
            fitted_model = fit_model(sampler, directory)
        except (TypeError, ValueError):  # Such as pd.NA in a scikit-learn encoder.
            continue
        if (settings := f"{fit_model.__name__} {sampler.choices}") not in seen_settings:
            seen_settings.add(settings)
            yield settings, fitted_model
        if len(seen_settings) == model_count:
            return


def load_client_export(source, table):
    """Return the model that the service loads from the upload of `Client`."""
    export = export_model(source)
    options = {"missing": export.missing, "categories": export.categories, "features": export.features}
    check_export(source, export, options, table)
    return load_model(export.content, **options)


def matches_library(source, table, output, prediction, row_count):
    expected = np.reshape(prediction, (len(table), -1))
    assert expected.std(axis=0).max() > 1e-4, "a constant model verifies nothing"
    table, expected = table[:row_count], expected[:row_count]
    result = shapley(source, table, background=table[:BACKGROUND_ROW_COUNT], output=output, threads=1)
    base_values = np.ravel(result.base_value)
    actual = result.values.to_numpy().reshape(len(table), len(base_values), -1).sum(axis=2) + base_values
    if (actual.shape[1], expected.shape[1]) == (1, 2):
        expected = expected[:, 1:]
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_values_sum_to_library_prediction_or_call_is_refused(tmp_path):
    rng = np.random.default_rng(SEED)
    accepted_combinations, refusals, wrong_combinations = [], [], []
    for fit_model, model_count in MODEL_COUNTS.items():
        for settings, (table, predictions, sources, file_options) in generate_fitted_models(
            fit_model, model_count, tmp_path
        ):
            for format_name in (*sources, "export"):
                output = str(rng.choice(list(predictions)))
                is_sampled = output == "response" and "margin" in predictions
                row_count = SAMPLED_ROW_COUNT if is_sampled else len(table)
                combination = f"{settings} format={format_name} output={output}"
                try:
                    is_export = format_name == "export"
                    source = load_client_export(sources["live"], table) if is_export else sources[format_name]
                    if file_options and format_name not in ("live", "export"):
                        source = load_model(source, **file_options)
                    is_correct = matches_library(source, table, output, predictions[output], row_count)
                except ShapwardError as error:
                    refusals.append(f"{combination}: {error}")
                else:
                    (accepted_combinations if is_correct else wrong_combinations).append(combination)

    assert not wrong_combinations, "\n".join(wrong_combinations)
    combination_count = len(accepted_combinations) + len(refusals)
    print(f"{len(accepted_combinations)} of {combination_count} accepted", *refusals, sep="\n")
    assert combination_count >= 500
    assert len(accepted_combinations) >= 0.95 * combination_count
