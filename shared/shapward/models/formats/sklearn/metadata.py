"""Reads feature names, class labels and categories from fitted scikit-learn estimators."""

from typing import Any

import numpy as np
import pandas as pd

from shapward.errors import ModelError
from shapward.models.base import Task
from shapward.models.formats.stored_names import get_stored_names
from shapward.models.limits import check_shape
from shapward.models.schema.column_matching import make_placeholder_names
from shapward.models.schema.encoding import InputSchema


def read_model_fields(
    estimator: Any, n_outputs: int, task: Task = "regression", **schema_fields: Any
) -> dict[str, Any]:
    """Return the keyword arguments of a `Model` for `estimator`.

    `task` applies only if `estimator` is not a classifier. `schema_fields` are passed to `InputSchema`.
    """
    features, has_feature_names = get_feature_names(estimator)
    check_shape(1, n_outputs)
    classes = get_class_labels(estimator)
    if classes is not None:
        if len(classes) < 2 or n_outputs != (1 if len(classes) == 2 else len(classes)):
            raise ModelError(
                f"The classifier has {len(classes)} class(es) and {n_outputs} output(s). Expected 1 output "
                "for 2 classes, or one output per class for more."
            )
        task = "binary" if len(classes) == 2 else "multiclass"
    return {
        "features": features,
        "objective": type(estimator).__name__,
        "task": task,
        "n_outputs": n_outputs,
        "classes": classes,
        "input_schema": InputSchema(has_feature_names=has_feature_names, **schema_fields),
    }


def get_feature_names(estimator: Any) -> tuple[tuple[str, ...], bool]:
    """Return the feature names of `estimator`, and False if they are placeholders.

    The tuple is empty for a custom estimator without `n_features_in_`.
    """
    if names := get_stored_names(estimator):
        return names, True
    n_features = getattr(estimator, "n_features_in_", 0)
    check_shape(n_features or 1, 1)
    return make_placeholder_names(n_features), False


def get_class_labels(estimator: Any) -> tuple[Any, ...] | None:
    classes = getattr(estimator, "classes_", None)
    if classes is None:
        return None
    if np.ndim(classes[0]):
        raise ModelError("Multi-output classifiers are not supported. Fit one model per outcome.")
    return tuple(np.asarray(classes).tolist())


def get_encoder_categories(encoder: Any) -> list[tuple[Any, ...]]:
    """Return the categories of each column of the fitted `encoder`, excluding missing values."""
    return [
        tuple(categories[pd.notna(categories)].tolist()) for categories in getattr(encoder, "categories_", [])
    ]
