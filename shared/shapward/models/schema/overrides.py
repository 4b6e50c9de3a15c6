"""Applies the options of `load_model` to a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from shapward.errors import OptionError, format_names
from shapward.models.base import Model
from shapward.models.booster_settings import UnrecordedSetting
from shapward.models.callable_model import FunctionModel
from shapward.models.offset_model import OffsetModel, add_offset
from shapward.models.schema.inference import has_truncated_names, resolve_category_keys

Categories = Mapping[str, Sequence[Any]]


def apply_overrides(
    model: Model,
    *,
    missing: float | Literal["none"] | None = None,
    categories: Categories | None = None,
    features: Sequence[str] | None = None,
    offset_column: str | None = None,
    prediction_column: str | None = None,
) -> Model:
    for name, column in (("offset_column", offset_column), ("prediction_column", prediction_column)):
        if not isinstance(column, str | None):
            raise OptionError(f"{name} must be the name of a column, got {type(column).__name__}.")
    if isinstance(model, OffsetModel):
        offset_column = offset_column or model.offset_column
        model = model.booster
    if features is not None:
        model = _override_features(model, _validate_unique_values(features, "features"))
    if missing is not None:
        model = _mark_as_recorded(_override_missing(model, missing), "sentinel", "sparse")
    if categories is not None:
        model = _override_categories(model, categories)
    if prediction_column is not None:
        model = replace(model, prediction_column=prediction_column)
    if offset_column is not None:
        model = _mark_as_recorded(model, "offset")
        if offset_column != "none":
            model = add_offset(model, offset_column, model.prediction_column)
    return model


def _mark_as_recorded(model: Model, *names: UnrecordedSetting) -> Model:
    if (settings := model.booster_settings) is None:
        return model
    return replace(model, booster_settings=replace(settings, unrecorded=settings.unrecorded - set(names)))


def _override_missing(model: Model, missing: Any) -> Model:
    sentinel = np.nan if isinstance(missing, str) and missing == "none" else missing
    if not isinstance(sentinel, Real):
        raise OptionError(
            f"missing must be the number that represents a missing value, or 'none', got {missing!r}."
        )
    missing_sentinel = None if np.isnan(float(sentinel)) else float(sentinel)
    return replace(model, input_schema=replace(model.input_schema, missing_sentinel=missing_sentinel))


def _validate_unique_values(items: Any, parameter_name: str) -> tuple[Any, ...]:
    """Return `items` as a tuple of distinct strings or numbers. Errors refer to `parameter_name`."""
    if not pd.api.types.is_list_like(items, allow_sets=False) or isinstance(items, Mapping):
        raise OptionError(f"{parameter_name} must be a list in training order, got {type(items).__name__}.")
    values = tuple(item.item() if isinstance(item, np.generic) else item for item in items)
    if not values or not all(isinstance(item, str | Real) and pd.notna(item) for item in values):
        raise OptionError(
            f"{parameter_name} must be a non-empty list of strings or numbers, without missing values."
        )
    if len(set(values)) < len(values):
        raise OptionError(f"{parameter_name} must not contain duplicates, got {format_names(values)}.")
    return values


def _override_features(model: Model, features: tuple[Any, ...]) -> Model:
    feature_names = tuple(map(str, features))
    index_by_feature = (
        {name: j for j, name in enumerate(model.features)} if model.input_schema.has_feature_names else {}
    )
    if any(index_by_feature.get(name, j) != j for j, name in enumerate(feature_names)):
        raise OptionError(
            f"features must preserve the order of the model's features: {format_names(index_by_feature)}."
        )
    if model.features and len(feature_names) != len(model.features):
        raise OptionError(
            f"features lists {len(feature_names)} names, but the model has {len(model.features)} features."
        )
    if isinstance(model, FunctionModel) and model.input_columns == ():
        model = replace(model, input_columns=feature_names)
    new_name_by_feature = dict(zip(model.features, feature_names, strict=False))
    categories = {
        new_name_by_feature.get(name, name): column_categories
        for name, column_categories in model.categories.items()
    }
    return replace(
        model,
        features=feature_names,
        categories=categories,
        input_schema=replace(model.input_schema, has_feature_names=True),
    )


def _override_categories(model: Model, user_categories: Categories) -> Model:
    if not isinstance(user_categories, Mapping):
        raise OptionError(
            "categories must be a mapping from column to category list, got "
            f"{type(user_categories).__name__}."
        )
    categories = {
        str(name): _validate_unique_values(column_categories, f"categories[{name!r}]")
        for name, column_categories in user_categories.items()
    }
    if model.input_schema.has_feature_names:
        categories = resolve_category_keys(categories, model.features)
    schema = model.input_schema
    stored_categories = {
        name: column_categories
        for name, column_categories in model.categories.items()
        if name not in {model.features[j] for j in schema.provisional_features}
    }
    required_counts = {model.features[j]: code_count for j, code_count in model.input_schema.code_counts}
    for name, column_categories in categories.items():
        model_categories = stored_categories.get(name, column_categories)
        if (
            model_categories != column_categories
            and not has_truncated_names(model_categories)
            and not isinstance(model, FunctionModel)
        ):
            raise OptionError(
                f"categories[{name!r}] differs from the categories stored in the model "
                f"({format_names(model.categories[name])}). Remove that key."
            )
        if len(column_categories) < required_counts.get(name, 0):
            raise OptionError(
                f"categories[{name!r}] has {len(column_categories)} entries, but the model uses "
                f"{required_counts[name]}. List every category that the column had in training, in the same "
                "order."
            )
    # The library itself takes the categories that it stores or encodes, and codes for any other feature.
    uncoded_features = {
        *schema.text_features,
        *(dict(schema.category_candidates) if schema.unassigned_categories else ()),
    }
    coded_features = {
        j
        for j, name in enumerate(model.features)
        if name not in stored_categories and j not in uncoded_features
    }
    return replace(
        model,
        categories=stored_categories | categories,
        coded_features=frozenset()
        if isinstance(model, FunctionModel)
        else model.coded_features | coded_features,
        input_schema=replace(schema, provisional_features=()),
    )
