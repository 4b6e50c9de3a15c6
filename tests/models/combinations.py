"""Draws tables and fits small models on them, with the predictions of each model's own library."""

from typing import NamedTuple

import catboost
import lightgbm
import numpy as np
import onnxruntime
import pandas as pd
import skops.io
import xgboost
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType, StringTensorType
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.base import is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

ROW_COUNT = 90
NUMERIC_COLUMNS = ["creatinine", "visits", "smoker"]
NUMERIC_DTYPES = {
    "numpy": ("float64", "int64", "bool"),
    "narrow": ("float32", "int16", "uint8"),
    "nullable": ("Float64", "Int64", "boolean"),
}
WARDS = ["renal", "ICU", "cardio", "onco", "day case"]
WARD_TYPES = {
    "object": (WARDS, object),
    "str": (WARDS, "str"),
    "string": (WARDS, "string"),
    "digits": (["01", "2", "10", "007", "3"], object),
    "category": (WARDS, "category"),
    "ordered": (WARDS, pd.CategoricalDtype([*WARDS, "unused"], ordered=True)),
    "integer category": ([30, 10, 2, 7, 1], "category"),
    "codes": ([3, 0, 4, 1, 2], None),
}
MISSING_MARKERS = {"absent": np.nan, "NaN": np.nan, "None": None, "NA": pd.NA, "-999": -999, "-1": -1}
SENTINELS = {"-999": -999, "-1": -1}


class FittedModel(NamedTuple):
    table: pd.DataFrame
    predictions: dict
    """The library's predictions for `table`, by the value of the option `output`."""
    sources: dict
    """The model by format. The entry "live" is the object that `export_model` receives."""
    file_options: dict | None = None
    """The `load_model` options for the formats other than "live"."""


class Sampler:
    """Draws settings and records them in `choices`."""

    def __init__(self, seed):
        self.rng, self.choices = np.random.default_rng(seed), {}

    def choose(self, name, options):
        """Return a random element of the list `options`, or a random value of the dict `options`."""
        key = self.choices[name] = list(options)[self.rng.integers(len(options))]
        return options[key] if isinstance(options, dict) else key


def draw_table(sampler, *, has_sentinels=False, has_missing_wards=True, ward_types=(*WARD_TYPES, "absent")):
    """Return a table, and a score that depends on each column and on its missing values."""
    rng = sampler.rng
    dtypes = sampler.choose("numeric dtypes", NUMERIC_DTYPES)
    ward_type = sampler.choose("ward", ward_types)
    marker_name = sampler.choose(
        "missing", [m for m in MISSING_MARKERS if has_sentinels or m not in SENTINELS]
    )
    marker = MISSING_MARKERS[marker_name]
    columns = [
        rng.lognormal(0, 0.4, ROW_COUNT).round(2),
        rng.integers(0, 6, ROW_COUNT),
        rng.integers(0, 2, ROW_COUNT),
    ]
    table = pd.DataFrame(dict(zip(NUMERIC_COLUMNS, columns, strict=True)))
    table = table.astype(dict(zip(NUMERIC_COLUMNS, dtypes, strict=True)))
    missing_masks = rng.random((4, ROW_COUNT)) < (0 if marker_name == "absent" else 0.15)
    score = 2 * columns[0] + 0.5 * columns[1] + columns[2] + [2, -2, 1, 2] @ missing_masks
    for name, missing_mask in zip(NUMERIC_COLUMNS, missing_masks, strict=False):
        if name != "smoker" and marker_name in SENTINELS:
            table[name] = table[name].mask(missing_mask, marker)
        elif name != "smoker" or (dtypes[2] == "boolean" and marker_name not in SENTINELS):
            table[name] = table[name].mask(missing_mask)
    if ward_type != "absent":
        wards, dtype = WARD_TYPES[ward_type]
        codes = rng.integers(0, len(wards), ROW_COUNT)
        values = np.array(wards, object)[codes]
        if has_missing_wards and marker_name not in SENTINELS:
            values[missing_masks[3]] = marker
        if ward_type == "codes":
            ward = pd.to_numeric(pd.Series(values)).astype("Int64" if dtypes[1] == "Int64" else float)
            ward = ward if ward.hasnans else ward.astype(dtypes[1])
        else:
            ward = pd.Series(values.tolist(), dtype=dtype)
        table.insert(int(rng.integers(4)), "ward", ward)
        score += np.array([2, -1, 0, 3, -2])[codes]
    return table, (score - score.mean()) / score.std()


def make_target(score, target_type):
    return {
        "number": score,
        "positive": np.exp(score / 2),
        "binary": (score > 0).astype(int),
        "labels": np.where(score > 0, "died", "survived"),
        "three": np.digitize(score, [-0.4, 0.4]),
        "two outcomes": np.column_stack([score, score**2]),
    }[target_type]


def predict_response(estimator, table):
    for method in ("predict_proba", "decision_function", "predict"):
        if hasattr(estimator, method):
            return getattr(estimator, method)(table)
    raise TypeError(f"{estimator} has no prediction method.")


def cast_text_to_category(table):
    """Return `table` as XGBoost and LightGBM require it."""
    is_text = "ward" in table and table["ward"].dtype.kind == "O"
    return table.astype({"ward": "category"}) if is_text else table


def save_model(model, path, **options):
    model.save_model(str(path), **options)
    return path


XGBOOST_OBJECTIVES = {
    "reg:squarederror": ("number", {}),
    "reg:absoluteerror": ("two outcomes", {}),
    "reg:quantileerror": ("number", {"quantile_alpha": [0.2, 0.8]}),
    "reg:gamma": ("positive", {}),
    "reg:tweedie": ("positive", {}),
    "count:poisson": ("positive", {}),
    "survival:cox": ("positive", {}),
    "binary:logistic": ("binary", {}),
    "multi:softprob": ("three", {}),
}


def fit_xgboost(sampler, directory):
    table, score = draw_table(sampler, has_sentinels=True)
    target_type, parameters = sampler.choose("objective", XGBOOST_OBJECTIVES)
    parameters = parameters | sampler.choose(
        "booster",
        {
            "hist": {},
            "approx": {"tree_method": "approx"},
            "dart": {"booster": "dart", "rate_drop": 0.3},
            "forest": {"num_parallel_tree": 2, "subsample": 0.8},
        },
    )
    if "ward" in table:
        parameters["max_cat_to_onehot"] = sampler.choose("max_cat_to_onehot", [1, 10])
    if sampler.choices["ward"] == "codes":
        parameters["feature_types"] = ["c" if name == "ward" else "q" for name in table]
    estimator = (xgboost.XGBClassifier if target_type in ("binary", "three") else xgboost.XGBRegressor)(
        objective=sampler.choices["objective"],
        n_estimators=4,
        max_depth=3,
        n_jobs=1,
        enable_categorical=True,
        missing=SENTINELS.get(sampler.choices["missing"], np.nan),
        **parameters,
    )
    native_table = cast_text_to_category(table)
    estimator.fit(native_table, make_target(score, target_type))
    predictions = {
        "margin": estimator.predict(native_table, output_margin=True),
        "response": predict_response(estimator, native_table),
    }
    files = {suffix: save_model(estimator, directory / f"model.{suffix}") for suffix in ("json", "ubj")}
    # Only the wrapper records the sentinel. A user may declare it, as the manual requires, or omit it.
    is_declared = sampler.choices["missing"] in SENTINELS and sampler.choose("declared", [True, False])
    sources = {"live": estimator, "booster": estimator.get_booster(), **files}
    return FittedModel(table, predictions, sources, {"missing": estimator.missing} if is_declared else None)


LIGHTGBM_OBJECTIVES = {
    "regression": "number",
    "huber": "number",
    "quantile": "number",
    "poisson": "positive",
    "tweedie": "positive",
    "binary": "labels",
    "multiclass": "three",
    "multiclassova": "three",
}


def fit_lightgbm(sampler, directory):
    table, score = draw_table(sampler)
    target_type = sampler.choose("objective", LIGHTGBM_OBJECTIVES)
    parameters = sampler.choose(
        "parameters",
        {
            "default": {},
            "dart": {"boosting_type": "dart"},
            "zero_as_missing": {"zero_as_missing": True},
            "use_missing": {"use_missing": False},
            "category sets": {"max_cat_to_onehot": 1, "cat_smooth": 1, "min_data_per_group": 3},
        },
    )
    categorical_columns = sampler.choose(
        "categorical_feature",
        {"auto": "auto", "with visits": [name for name in table if name in ("ward", "visits")]},
    )
    estimator = (lightgbm.LGBMClassifier if target_type in ("labels", "three") else lightgbm.LGBMRegressor)(
        objective=sampler.choices["objective"],
        n_estimators=4,
        num_leaves=8,
        min_child_samples=4,
        n_jobs=1,
        verbose=-1,
        **parameters,
    )
    native_table = cast_text_to_category(table)
    estimator.fit(native_table, make_target(score, target_type), categorical_feature=categorical_columns)
    predictions = {
        "margin": estimator.predict(native_table, raw_score=True),
        "response": predict_response(estimator, native_table),
    }
    path = save_model(estimator.booster_, directory / "model.txt")
    return FittedModel(table, predictions, {"live": estimator, "booster": estimator.booster_, "text": path})


CATBOOST_OBJECTIVES = {
    "RMSE": "number",
    "MAE": "number",
    "MultiRMSE": "two outcomes",
    "Poisson": "positive",
    "Tweedie:variance_power=1.5": "positive",
    "Logloss": "labels",
    "MultiClass": "three",
}


def fit_catboost(sampler, directory):
    table, score = draw_table(sampler, has_missing_wards=False)  # CatBoost rejects a missing category.
    target_type = sampler.choose("objective", CATBOOST_OBJECTIVES)
    parameters = {
        "grow_policy": sampler.choose("grow_policy", ["SymmetricTree", "Depthwise", "Lossguide"]),
        "nan_mode": sampler.choose("nan_mode", ["Min", "Max"]),
    }
    if "ward" in table:
        parameters |= {
            "cat_features": ["ward"],
            "one_hot_max_size": sampler.choose("one_hot_max_size", [2, 10]),
        }
    estimator = (
        catboost.CatBoostClassifier if target_type in ("labels", "three") else catboost.CatBoostRegressor
    )(
        loss_function=sampler.choices["objective"],
        iterations=4,
        depth=3,
        learning_rate=0.3,
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
        **parameters,
    )
    # CatBoost rejects pd.NA in a numeric feature.
    native_table = table.astype({name: float for name in NUMERIC_COLUMNS if table[name].hasnans})
    estimator.fit(native_table, make_target(score, target_type))
    predictions = {
        "margin": estimator.predict(native_table, prediction_type="RawFormulaVal"),
        "response": predict_response(estimator, native_table),
    }
    files = {
        suffix: save_model(estimator, directory / f"model.{suffix}", format=suffix)
        for suffix in ("cbm", "json")
    }
    return FittedModel(table, predictions, {"live": estimator, **files})


def create_convertible_estimators():
    """Return, by name, the target type and an estimator that skl2onnx converts."""
    ensemble_parameters = {"n_estimators": 3, "max_depth": 3, "random_state": 0}
    return {
        "ridge": ("number", linear_model.Ridge()),
        "poisson": ("positive", linear_model.PoissonRegressor(alpha=0.1)),
        "logistic": ("labels", linear_model.LogisticRegression()),
        "multinomial": ("three", linear_model.LogisticRegression()),
        "linear svm": ("binary", svm.LinearSVC(random_state=0)),
        "tree": ("number", tree.DecisionTreeRegressor(max_depth=4, random_state=0)),
        "forest": ("three", ensemble.RandomForestClassifier(**ensemble_parameters)),
        "boosting": ("binary", ensemble.GradientBoostingClassifier(**ensemble_parameters)),
    }


def create_native_missing_estimators():
    """Return, by name, the target type and an estimator that accepts missing values."""
    parameters = {"max_depth": 3, "random_state": 0}
    return {
        "histogram": (
            "binary",
            ensemble.HistGradientBoostingClassifier(max_iter=3, min_samples_leaf=4, **parameters),
        ),
        "histogram poisson": (
            "positive",
            ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=3, **parameters),
        ),
        "xgboost": (
            "binary",
            xgboost.XGBClassifier(n_estimators=4, n_jobs=1, enable_categorical=True, **parameters),
        ),
        "lightgbm": (
            "three",
            lightgbm.LGBMClassifier(n_estimators=3, min_child_samples=4, n_jobs=1, verbose=-1, **parameters),
        ),
    }


def fit_with_calibration(sampler, estimator, table, target, directory):
    if is_classifier(estimator) and (method := sampler.choose("calibration", [None, "sigmoid", "isotonic"])):
        estimator = CalibratedClassifierCV(estimator, method=method, cv=2)
    estimator.fit(table, target)
    skops.io.dump(estimator, path := directory / "model.skops")
    return FittedModel(
        table, {"response": predict_response(estimator, table)}, {"live": estimator, "skops": path}
    )


def fit_sklearn_estimator(sampler, directory):
    table, score = draw_table(
        sampler, ward_types=["category", "ordered", "integer category", "codes", "absent"]
    )
    target_type, estimator = sampler.choose("estimator", create_native_missing_estimators())
    return fit_with_calibration(sampler, estimator, table, make_target(score, target_type), directory)


def fit_sklearn_pipeline(sampler, directory):
    table, score = draw_table(sampler, has_sentinels=True, ward_types=list(WARD_TYPES))
    target_type, estimator = sampler.choose(
        "estimator", create_convertible_estimators() | create_native_missing_estimators()
    )
    encoder = sampler.choose(
        "encoder",
        {
            "one-hot": preprocessing.OneHotEncoder(handle_unknown="ignore"),
            "infrequent": preprocessing.OneHotEncoder(
                handle_unknown="infrequent_if_exist", max_categories=4, drop="first"
            ),
            "ordinal": preprocessing.OrdinalEncoder(
                handle_unknown="use_encoded_value", unknown_value=-1, encoded_missing_value=-2
            ),
            "imputed": make_pipeline(
                SimpleImputer(strategy="most_frequent"), preprocessing.OneHotEncoder(handle_unknown="ignore")
            ),
        },
    )
    imputer = SimpleImputer(
        missing_values=SENTINELS.get(sampler.choices["missing"], np.nan),
        add_indicator=sampler.choose("add_indicator", [False, True]),
    )
    transformer = make_column_transformer(
        (make_pipeline(imputer, preprocessing.StandardScaler()), NUMERIC_COLUMNS), (encoder, ["ward"])
    )
    pipeline = make_pipeline(transformer, estimator)
    return fit_with_calibration(sampler, pipeline, table, make_target(score, target_type), directory)


def fit_onnx(sampler, directory):
    table, score = draw_table(sampler, has_sentinels=True, has_missing_wards=False)
    target_type, estimator = sampler.choose("estimator", create_convertible_estimators())
    options = {"raw_scores": True} if is_classifier(estimator) else {}
    if hasattr(estimator, "predict_proba"):
        options = sampler.choose(
            "options",
            {
                "zipmap": {"zipmap": True},
                "matrix": {"zipmap": False},
                "columns": {"zipmap": "columns"},
                "scores": {"zipmap": False, "raw_scores": True},
            },
        )
    if isinstance(estimator, ensemble.RandomForestClassifier):
        options.pop("raw_scores", None)
    missing_value = float(SENTINELS.get(sampler.choices["missing"], np.nan))
    transformers = [(SimpleImputer(missing_values=missing_value), NUMERIC_COLUMNS)]
    inputs = {name: table[[name]].to_numpy(np.float32, na_value=np.nan) for name in NUMERIC_COLUMNS}
    input_types = {name: FloatTensorType([None, 1]) for name in table}
    if "ward" in table:
        is_text = isinstance(table["ward"].iloc[0], str)
        transformers.append(
            (
                sampler.choose(
                    "encoder",
                    {"one-hot": preprocessing.OneHotEncoder(), "ordinal": preprocessing.OrdinalEncoder()},
                ),
                ["ward"],
            )
        )
        inputs["ward"] = table[["ward"]].to_numpy(object if is_text else np.int64)
        input_types["ward"] = (StringTensorType if is_text else Int64TensorType)([None, 1])
    pipeline = make_pipeline(make_column_transformer(*transformers), estimator)
    pipeline.fit(table, make_target(score, target_type))
    graph = convert_sklearn(
        pipeline, initial_types=list(input_types.items()), options={id(estimator): options}
    )
    (path := directory / "model.onnx").write_bytes(graph.SerializeToString())
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    outputs = onnxruntime.InferenceSession(path, session_options).run(None, inputs)
    # A classifier's first output is the label. The others are a matrix, a list of dicts, or one per class.
    response = np.column_stack([pd.DataFrame(output) for output in outputs[is_classifier(estimator) :]])
    return FittedModel(table, {"response": response}, {"live": graph, "onnx": path})
