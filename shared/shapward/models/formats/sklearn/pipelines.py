"""Reads a scikit-learn pipeline as a sequence of transformers followed by a final model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from sklearn import ensemble, preprocessing
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import FeatureUnion, Pipeline

from shapward.array_types import FloatArray
from shapward.errors import ModelError
from shapward.models.base import LinearModel, Model
from shapward.models.callable_model import FunctionModel
from shapward.models.formats.libraries import is_from_library
from shapward.models.formats.sklearn.boosters import ParsedBooster
from shapward.models.formats.sklearn.estimators import unwrap_estimator
from shapward.models.formats.sklearn.metadata import get_encoder_categories, get_feature_names
from shapward.models.pipeline_model import PipelineFunction
from shapward.models.schema.column_matching import find_matching_columns
from shapward.models.schema.encoding import InputSchema

_AFFINE_TYPES = (
    preprocessing.StandardScaler,
    preprocessing.RobustScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    PCA,
)
_ENCODER_TYPES = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
_META_ESTIMATOR_TYPES = (
    ensemble.VotingClassifier,
    ensemble.VotingRegressor,
    ensemble.StackingClassifier,
    ensemble.StackingRegressor,
    OneVsRestClassifier,
    MultiOutputRegressor,
)
_MAX_AFFINE_FEATURES = 5_000
ModelT = TypeVar("ModelT", bound=Model)


def flatten_steps(estimator: Any) -> list[Any]:
    """Return the flattened steps of `estimator`, without resamplers, which only act in training."""
    estimator = unwrap_estimator(estimator)
    if isinstance(estimator, Pipeline):
        return [step for _, nested_step in estimator.steps for step in flatten_steps(nested_step)]
    is_inactive = estimator is None or estimator == "passthrough" or hasattr(estimator, "fit_resample")
    return [] if is_inactive else [estimator]


def read_pipeline(steps: Sequence[Any], final_model: Model, *, sparse_as_missing: bool) -> Model:
    """Return the model that applies the transformers `steps` and then `final_model`.

    With `sparse_as_missing`, the unstored entries of a sparse matrix are NaN instead of zero, as in XGBoost.
    """
    columns, has_feature_names = get_feature_names(steps[0])
    pipeline_function = PipelineFunction(
        steps, final_model, columns if has_feature_names else None, sparse_as_missing
    )
    model_fields = {
        name: getattr(final_model, name)
        for name in ("task", "link", "link_scale", "n_outputs", "classes", "notes")
    }
    model_fields["objective"] = f"Pipeline({final_model.objective})"
    is_affine = all(type(step) in _AFFINE_TYPES and not getattr(step, "clip", False) for step in steps)
    if is_affine and isinstance(final_model, LinearModel) and len(columns) <= _MAX_AFFINE_FEATURES:
        slopes, intercepts = _compose_affine_steps(pipeline_function, columns)
        input_schema = replace(
            final_model.input_schema,
            has_feature_names=has_feature_names,
            missing_sentinel=None,
            missing_as_zero=False,
        )
        return LinearModel(
            features=columns, slopes=slopes, intercepts=intercepts, input_schema=input_schema, **model_fields
        )

    dropped_columns = _find_dropped_columns(steps[0]) if has_feature_names else set()
    features = tuple(name for j, name in enumerate(columns) if j not in dropped_columns)
    return FunctionModel(
        function=pipeline_function,
        input_columns=features if has_feature_names or not features else None,
        features=features,
        input_schema=InputSchema(
            has_feature_names=has_feature_names, accepts_text=type(steps[0]) not in _AFFINE_TYPES
        ),
        **model_fields,
    )


def _compose_affine_steps(
    pipeline_function: PipelineFunction, columns: Sequence[str]
) -> tuple[FloatArray, FloatArray]:
    """Return the slopes and intercepts of an affine pipeline. A large `step_size` limits rounding error."""
    step_size = 2.0**40
    basis_rows = np.vstack([np.zeros(len(columns)), step_size * np.eye(len(columns))])
    margins = pipeline_function(
        basis_rows if pipeline_function.columns is None else pd.DataFrame(basis_rows, columns=columns)
    )
    return (margins[1:] - margins[0]) / step_size, margins[0]


def _find_dropped_columns(step: Any) -> set[int]:
    """Return the indices of the input columns that `step` drops, if it is a `ColumnTransformer`."""
    if not isinstance(step, ColumnTransformer):
        return set()
    used_indices = (
        step._transformer_to_input_indices[name]
        for name, transformer, _ in step.transformers_
        if transformer != "drop"
    )
    return set(range(step.n_features_in_)).difference(*used_indices)


def add_encoder_categories(model: ModelT, estimator: Any, read_booster: Callable[[Any], Model]) -> ModelT:
    """Add the categories and sentinels of the steps in `estimator` to `model`, if it is a black box."""
    if not isinstance(model, FunctionModel) or not model.features:
        return model
    steps = flatten_steps(estimator)
    columns, _ = get_feature_names(steps[0])
    columns = columns if set(model.features) <= set(columns) else model.features
    fitted_values = {columns[j]: values for j, values in _find_column_values(steps).items()}
    categories = {
        name: tuple(value for value in values if pd.notna(value)) for name, values in fitted_values.items()
    }
    none_fitted_features = tuple(
        j
        for j, name in enumerate(model.features)
        if {value for value in fitted_values.get(name, ()) if pd.isna(value)} == {None}
    )
    components = list(_iterate_estimators(steps))
    vocabularies = tuple(
        dict.fromkeys(
            vocabulary
            for component in components
            if isinstance(component, _ENCODER_TYPES)
            for vocabulary in get_encoder_categories(component)
        )
    )
    sentinels = {columns[j]: sentinel for j, sentinel in _find_sentinels(steps[0]).items()}
    feature_sentinels = tuple(
        (j, sentinels[name]) for j, name in enumerate(model.features) if name in sentinels
    )
    booster_categories = _find_booster_categories(components, model.features, read_booster)
    return replace(
        model,
        categories={model.features[j]: values for j, values in booster_categories.items()} | categories,
        category_input_features=tuple(j for j in booster_categories if model.features[j] not in categories),
        none_fitted_features=none_fitted_features,
        input_schema=replace(
            model.input_schema, vocabularies=vocabularies, feature_sentinels=feature_sentinels
        ),
    )


def _find_sentinels(estimator: Any) -> dict[int, float]:
    """Return by column index the nonzero number that the first step of `estimator` reads as missing."""
    step = next(iter(flatten_steps(estimator)), None)
    if isinstance(step, ColumnTransformer):
        return {
            step._transformer_to_input_indices[name][j]: sentinel
            for name, transformer, _ in step.transformers_
            for j, sentinel in _find_sentinels(transformer).items()
        }
    if not isinstance(step, SelectorMixin) and (nested_estimators := _get_nested_estimators(step)):
        return dict(set.intersection(*(set(_find_sentinels(nested).items()) for nested in nested_estimators)))
    if isinstance(step, ParsedBooster):
        sentinel = step.model.input_schema.missing_sentinel
    else:
        sentinel = getattr(step, "missing" if is_from_library("xgboost", step) else "missing_values", None)
    if not isinstance(sentinel, Real) or pd.isna(sentinel) or sentinel == 0:
        return {}
    return dict.fromkeys(range(getattr(step, "n_features_in_", 0)), float(sentinel))


def _find_booster_categories(
    components: Sequence[Any], features: Sequence[str], read_booster: Callable[[Any], Model]
) -> dict[int, tuple[Any, ...]]:
    """Return, by index in `features`, the categories that boosters in `components` store under that name."""
    categories: dict[int, tuple[Any, ...]] = {}
    for component in components:
        if isinstance(component, ParsedBooster):
            booster = component.model
        elif is_from_library("xgboost", component) or is_from_library("lightgbm", component):
            try:
                booster = read_booster(component)
            except ModelError:  # Its library can still call a booster that cannot be parsed.
                continue
        else:
            continue
        # A ColumnTransformer prefixes its output names with "<transformer>__".
        names = [name if name in features else name.rpartition("__")[2] for name in booster.categories]
        for matches, values in zip(
            find_matching_columns(names, features), booster.categories.values(), strict=True
        ):
            if len(matches) == 1:
                categories[matches[0]] = tuple(dict.fromkeys((*categories.get(matches[0], ()), *values)))
    return categories


def _iterate_estimators(steps: Sequence[Any]) -> Iterator[Any]:
    """Yield `steps` and the fitted estimators nested in them."""
    for step in steps:
        yield step
        nested_estimators = (
            [nested_estimator for _, nested_estimator, _ in step.transformers_]
            if isinstance(step, ColumnTransformer)
            else _get_nested_estimators(step)
        )
        for nested_estimator in nested_estimators:
            yield from _iterate_estimators(flatten_steps(nested_estimator))


def _get_nested_estimators(estimator: Any) -> list[Any]:
    """Return the nested estimators that receive all input columns of the meta-estimator `estimator`."""
    if isinstance(estimator, CalibratedClassifierCV):
        return [fold.estimator for fold in estimator.calibrated_classifiers_]
    if isinstance(estimator, FeatureUnion):
        return [transformer for _, transformer in estimator.transformer_list]
    if isinstance(estimator, _META_ESTIMATOR_TYPES):
        return list(estimator.estimators_)
    if isinstance(estimator, FixedThresholdClassifier):
        return [getattr(estimator, "estimator_", estimator.estimator)]
    inner_estimator = getattr(estimator, "regressor_", getattr(estimator, "estimator_", None))
    return (
        [] if inner_estimator is None or isinstance(estimator, ensemble.BaseEnsemble) else [inner_estimator]
    )


def _find_column_values(steps: Sequence[Any]) -> dict[int, tuple[Any, ...]]:
    """Return by column index the fitted values, with missing markers, that `steps` encode unmodified."""
    for step_index, step in enumerate(steps):
        if isinstance(step, _ENCODER_TYPES):
            return {j: tuple(values.tolist()) for j, values in enumerate(getattr(step, "categories_", []))}
        if isinstance(step, ColumnTransformer):
            return {
                step._transformer_to_input_indices[name][j]: categories
                for name, transformer, _ in step.transformers_
                for j, categories in _find_column_values(flatten_steps(transformer)).items()
            }
        if nested_estimators := _get_nested_estimators(step):
            merged_categories: dict[int, tuple[Any, ...]] = {}
            for nested_estimator in nested_estimators:
                for j, categories in _find_column_values(flatten_steps(nested_estimator)).items():
                    merged_categories[j] = tuple(dict.fromkeys((*merged_categories.get(j, ()), *categories)))
            return merged_categories
        if not isinstance(step, SimpleImputer) or step.add_indicator or pd.isna(step.statistics_).any():
            break
        values_by_column = _find_column_values(steps[step_index + 1 :])
        # If the encoder never received the fill value, the imputer's marker did not occur in training.
        return {
            j: (*values, step.missing_values)
            if pd.isna(step.missing_values) and step.statistics_[j] in values
            else values
            for j, values in values_by_column.items()
        }
    return {}
