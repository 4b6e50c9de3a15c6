"""Reads a fitted scikit-learn estimator, search object or pipeline."""

from collections.abc import Callable
from typing import Any

from shapward.models.base import Model
from shapward.models.formats.catboost.model import CatBoostModel
from shapward.models.formats.libraries import is_from_library
from shapward.models.formats.sklearn.estimators import read_estimator, unwrap_estimator
from shapward.models.formats.sklearn.native import add_native_predictor
from shapward.models.formats.sklearn.pipelines import add_encoder_categories, flatten_steps, read_pipeline


def read_sklearn(source: Any, read_final_step: Callable[[Any], Model]) -> Model:
    """Convert `source` to a `Model`. `read_final_step` reads the final estimator, of any library."""
    *steps, final_step = flatten_steps(source)
    if final_step is source:
        model = add_encoder_categories(read_estimator(source), source, read_final_step)
        return add_native_predictor(model, source, source)
    model = read_final_step(final_step)
    if not steps:
        return model
    if isinstance(model, CatBoostModel) and model.splits.categorical_features:
        model = model.to_function_model()  # Its categories are known only after the steps.
    sparse_as_missing = is_from_library("xgboost", final_step) or getattr(
        final_step, "sparse_as_missing", False
    )
    model = read_pipeline(steps, model, sparse_as_missing=sparse_as_missing)
    model = add_encoder_categories(model, source, read_final_step)
    if getattr(final_step, "decision_function_shape", None) == "ovo":
        return model  # The pipeline's own scores are for pairs of classes, so they are not comparable.
    return add_native_predictor(model, unwrap_estimator(source), steps[0])
