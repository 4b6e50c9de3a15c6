"""A booster that was trained with an offset: XGBoost's `base_margin` or LightGBM's `init_score`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import OptionError, TableError
from shapward.models.base import Model
from shapward.models.schema.column_matching import find_matching_columns, locate_features
from shapward.models.schema.encoding import to_numeric

_SHARED_FIELDS = ("objective", "task", "link", "link_scale", "classes", "categories", "notes", "origin")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class OffsetModel(Model):
    """Adds a column to the margin of `booster`. That column is the last feature, unless `booster` has it."""

    booster: Model
    offset_column: str

    def bind_tables(self, *tables: pd.DataFrame, ignored_columns: Iterable[object] = ()) -> Model:
        if not tables:
            return self
        offset_column = str(tables[0].columns[locate_features([self.offset_column], tables[0])[0]])
        booster = self.booster.bind_tables(*tables, ignored_columns=[*ignored_columns, offset_column])
        return add_offset(booster, offset_column, self.prediction_column)

    def encode_features(self, table: pd.DataFrame) -> FloatArray:
        rows = self.booster.encode_features(table)
        offsets = to_numeric(table.iloc[:, locate_features([self.offset_column], table)[0]])
        if not np.isfinite(offsets).all():
            raise TableError(
                f"offset_column={self.offset_column!r} has a missing or infinite value in row "
                f"{np.argmin(np.isfinite(offsets)) + 1}. Correct it, or drop that row."
            )
        if self.offset_column not in self.booster.features:
            return np.column_stack([rows, offsets])
        if np.isnan(rows[:, self.features.index(self.offset_column)]).any():
            raise TableError(
                f"offset_column={self.offset_column!r} is also a feature, and contains the model's missing "
                "value. Copy it to a separate column for the offset."
            )
        return rows

    def predict_margin(self, rows: FloatArray) -> FloatArray:
        assert self.booster.booster_settings is not None
        margin = self.booster.predict_margin(np.ascontiguousarray(rows[:, : len(self.booster.features)]))
        offsets = rows[:, [self.features.index(self.offset_column)]]
        return margin - self.booster.booster_settings.replaced_intercept + offsets


def add_offset(booster: Model, offset_column: str, prediction_column: str | None) -> OffsetModel:
    if booster.booster_settings is None or booster.n_outputs > 1:
        raise OptionError(
            f"offset_column requires an XGBoost or LightGBM model with one output, got {booster!r}. For "
            "another model, pass a function that adds the offset."
        )
    (feature_indices,) = find_matching_columns([offset_column], booster.features)
    offset_column = booster.features[feature_indices[0]] if feature_indices else offset_column
    return OffsetModel(
        booster=replace(booster, prediction_column=prediction_column),
        offset_column=offset_column,
        prediction_column=prediction_column,
        features=booster.features if feature_indices else (*booster.features, offset_column),
        input_schema=booster.input_schema,
        thread_safe=booster.thread_safe,
        verifier=booster.verifier,
        **{name: getattr(booster, name) for name in _SHARED_FIELDS},
    )
