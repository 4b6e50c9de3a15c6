"""Reads CatBoost's JSON model. A binary .cbm file is first converted to JSON by the catboost package."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import orjson

from shapward.errors import ModelError
from shapward.models.base import Link, Model, Task
from shapward.models.formats.catboost.library import load_native_model, serialize_native_model
from shapward.models.formats.catboost.model import CatBoostModel, CatBoostTreeModel
from shapward.models.formats.catboost.splits import read_splits
from shapward.models.formats.catboost.trees import read_ensembles
from shapward.models.limits import check_shape
from shapward.models.schema.encoding import InputSchema
from shapward.trees.ensemble import require_valid_model

_REGRESSION_LOSSES = (
    "Expectile", "Huber", "LogCosh", "LogLinQuantile", "Lq", "MAE", "MAPE", "MultiQuantile", "MultiRMSE",
    "MultiRMSEWithMissingValues", "Quantile", "RMSE",
)  # fmt: skip
_RANKING_LOSSES = (
    "GroupQuantile", "LambdaMart", "PairLogit", "PairLogitPairwise", "QueryCrossEntropy", "QueryRMSE",
    "QuerySoftMax", "StochasticFilter", "StochasticRank", "YetiRank", "YetiRankPairwise",
)  # fmt: skip
_MULTI_TARGET_LOSSES = (
    "MultiCrossEntropy", "MultiLogloss", "MultiRMSE", "MultiRMSEWithMissingValues", "SurvivalAft",
)  # fmt: skip
_LOSSES: dict[str, tuple[Task, Link]] = {
    **dict.fromkeys(_REGRESSION_LOSSES, ("regression", "identity")),
    **dict.fromkeys(_RANKING_LOSSES, ("ranking", "identity")),
    "Cox": ("survival", "log"),
    "CrossEntropy": ("binary", "logit"),
    "Focal": ("binary", "logit"),
    "Logloss": ("binary", "logit"),
    "MultiClass": ("multiclass", "softmax"),
    "MultiClassOneVsAll": ("multiclass", "logit"),
    "MultiCrossEntropy": ("binary", "logit"),
    "MultiLogloss": ("binary", "logit"),
    "Poisson": ("count", "log"),
    "SurvivalAft": ("survival", "log"),
    "Tweedie": ("regression", "log"),
}
"""Any other loss, such as a custom one, has an unknown task, and its response is the raw prediction."""


def read_catboost_binary(content: bytes) -> Model:
    native_model = load_native_model(content, "cbm")
    document = orjson.loads(serialize_native_model(native_model, "json"))
    model = _read_document(document, lambda: native_model)
    if _has_ambiguous_ctrs(document, model):
        note = "The model has category statistics for several targets, so CatBoost is called."
        return replace(model.to_function_model(), notes=(note,))
    return model


def read_catboost_json(document: dict[str, Any], content: bytes) -> Model:
    """Build a model from `document`, the parsed JSON of the file `content`."""
    model = _read_document(document, cache(lambda: load_native_model(content, "json")))
    if _has_ambiguous_ctrs(document, model):
        raise ModelError(
            "CatBoost's JSON omits category statistics of a model with several targets. Save it with "
            'model.save_model("model.cbm").'
        )
    return model


def _has_ambiguous_ctrs(document: dict[str, Any], model: Model) -> bool:
    """Return whether there are CTRs for several targets. The JSON stores the table of only one target."""
    has_several_targets = model.objective in _MULTI_TARGET_LOSSES or (
        model.objective not in (*_LOSSES, "RMSEWithUncertainty") and model.n_outputs > 1
    )
    ctr_types = {ctr["ctr_type"] for ctr in document["features_info"].get("ctrs", ())}
    return has_several_targets and bool(ctr_types - {"Counter", "FeatureFreq"})


def _read_loss_name(model_info: dict[str, Any]) -> str:
    loss = model_info.get("loss_function") or model_info.get("params", {}).get("loss_function", "unknown")
    if isinstance(loss, str):  # A sum of models stores a JSON string, or a description such as "Lq:q=3".
        loss = orjson.loads(loss) if loss.startswith("{") else {"type": loss.partition(":")[0]}
    return str(loss["type"])


def _read_document(document: dict[str, Any], get_native_model: Callable[[], Any]) -> CatBoostModel:
    features, has_feature_names = _read_feature_names(document["features_info"])
    splits = read_splits(document, len(features))
    ensembles = read_ensembles(document, len(splits.feature))
    check_shape(len(features), len(ensembles))
    model_info = document.get("model_info") or {}
    objective = _read_loss_name(model_info)
    task, link = _LOSSES.get(objective, ("unknown", "identity"))
    class_params = model_info.get("class_params") or model_info.get("multiclass_params") or {}
    label_indices = [int(label) for label in class_params.get("class_to_label", ())]
    class_names = class_params.get("class_names")
    classes = tuple(class_names[i] if class_names else i for i in label_indices)
    has_classes = len(classes) == max(len(ensembles), 2) and (task == "multiclass" or len(ensembles) == 1)
    require_valid_model(
        all(isinstance(label, str | int | float) for label in classes), "a class name is not a scalar"
    )

    # The categories come from tables, so the trees have none until `bind_tables`.
    trees = splits.build_trees(ensembles, dict.fromkeys(splits.categorical_features, np.empty(0, np.int32)))
    fields: dict[str, Any] = {
        "features": features,
        "objective": objective,
        "task": task,
        "link": link,
        "n_outputs": len(ensembles),
        "classes": classes if has_classes else None,
        "input_schema": InputSchema(has_feature_names=has_feature_names),
        "split_trees": trees,
        "splits": splits,
        "get_native_model": get_native_model,
        "native_columns": tuple(label_indices) if has_classes and task == "multiclass" else None,
    }
    if trees.combinations:
        return CatBoostModel(**fields)
    return CatBoostTreeModel(**fields, ensembles=trees.substitute_splits())


def _read_feature_names(features_info: dict[str, Any]) -> tuple[tuple[str, ...], bool]:
    """Return the names in `features_info` in column order, and whether they are user-supplied.

    CatBoost names the columns of an array "0", "1", ...
    """
    features = sorted(
        (feature["flat_feature_index"], str(feature.get("feature_id") or feature["flat_feature_index"]))
        for kind in ("float_features", "categorical_features")
        for feature in features_info.get(kind, ())
    )
    require_valid_model(
        [index for index, _ in features] == list(range(len(features))),
        "flat_feature_index does not number the numeric and categorical features consecutively",
    )
    names = tuple(name for _, name in features)
    require_valid_model(len(set(names)) == len(names), "two features have the same feature_id")
    return names, names != tuple(map(str, range(len(names))))
