"""Predictions of an in-memory LightGBM model, for verification."""

from functools import partial
from typing import Any

import pandas as pd

from shapward.models.native import NativePrediction, NativePredictor


def create_live_predictor(source: Any, *, is_averaged: bool) -> NativePredictor:
    """Return a predictor that calls `source`. In rf mode (`is_averaged`), the raw score is not the margin."""
    return NativePredictor("LightGBM", partial(_predict_table, source, is_averaged), tolerance=1e-6)


def _predict_table(source: Any, is_averaged: bool, table: pd.DataFrame) -> NativePrediction:
    table = table.set_axis(getattr(source, "booster_", source).feature_name(), axis=1)
    return NativePrediction(
        None if is_averaged else source.predict(table, raw_score=True, num_threads=1),
        getattr(source, "predict_proba", source.predict)(table, num_threads=1),
    )
