import numpy as np
import pytest
import skops.io
import xgboost as xgb
from sklearn import ensemble, linear_model, svm, tree
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from shapward import ModelError, TableError, load_model
from shapward.models.base import LinearModel, TreeModel
from shapward.models.callable_model import FunctionModel
from shapward.models.loading import export_model
from tests.models.cohorts import assert_close, make_cohort, make_target, make_threshold_rows, predict_response

SMALL_ENSEMBLE_PARAMS = {"n_estimators": 4, "random_state": 0}
TREE_CASES = [
    ("number", tree.DecisionTreeRegressor()),
    ("three", tree.ExtraTreeClassifier(random_state=0)),
    (
        "binary",
        ensemble.RandomForestClassifier(class_weight="balanced", min_samples_leaf=3, **SMALL_ENSEMBLE_PARAMS),
    ),
    ("two outcomes", ensemble.RandomForestRegressor(**SMALL_ENSEMBLE_PARAMS)),
    ("three", ensemble.ExtraTreesClassifier(**SMALL_ENSEMBLE_PARAMS)),
    ("three", ensemble.BaggingClassifier(max_features=3, **SMALL_ENSEMBLE_PARAMS)),
    ("number", ensemble.GradientBoostingRegressor(loss="huber", **SMALL_ENSEMBLE_PARAMS)),
    ("number", ensemble.GradientBoostingRegressor(init="zero", **SMALL_ENSEMBLE_PARAMS)),
    ("binary", ensemble.GradientBoostingClassifier(loss="exponential", **SMALL_ENSEMBLE_PARAMS)),
    ("three", ensemble.GradientBoostingClassifier(**SMALL_ENSEMBLE_PARAMS)),
    ("positive", ensemble.HistGradientBoostingRegressor(loss="poisson", max_iter=4)),
    ("binary", ensemble.HistGradientBoostingClassifier(max_iter=4)),
    ("three", ensemble.HistGradientBoostingClassifier(max_iter=4)),
]
NON_TREE_CASES = [
    (LinearModel, "two outcomes", linear_model.Ridge()),
    (LinearModel, "number", linear_model.LinearRegression(fit_intercept=False)),
    (LinearModel, "positive", linear_model.PoissonRegressor()),
    (LinearModel, "binary", linear_model.LogisticRegression(solver="liblinear")),
    (LinearModel, "three", linear_model.LogisticRegression()),
    (LinearModel, "three", LinearDiscriminantAnalysis()),
    (LinearModel, "binary", svm.LinearSVC()),
    (LinearModel, "binary", make_pipeline(StandardScaler(), PCA(3), linear_model.LogisticRegression())),
    (LinearModel, "number", GridSearchCV(linear_model.Lasso(), {"alpha": [0.01, 0.1]}, cv=2)),
    (FunctionModel, "three", linear_model.SGDClassifier(loss="log_loss", random_state=0)),
    (FunctionModel, "number", svm.SVR()),
    (FunctionModel, "three", svm.SVC()),
    (FunctionModel, "binary", CalibratedClassifierCV(svm.SVC(), cv=2)),
    (FunctionModel, "three", GaussianNB()),
    (FunctionModel, "two outcomes", KNeighborsRegressor(algorithm="brute")),
    (
        FunctionModel,
        "number",
        make_pipeline(StandardScaler(), MLPRegressor(hidden_layer_sizes=[4], tol=1, random_state=0)),
    ),
    (
        FunctionModel,
        "binary",
        make_pipeline(SelectKBest(k=2), ensemble.RandomForestClassifier(**SMALL_ENSEMBLE_PARAMS)),
    ),
    (FunctionModel, "binary", ensemble.AdaBoostClassifier(**SMALL_ENSEMBLE_PARAMS)),
    (
        FunctionModel,
        "number",
        ensemble.GradientBoostingRegressor(init=linear_model.Ridge(), **SMALL_ENSEMBLE_PARAMS),
    ),
    (
        FunctionModel,
        "number",
        ensemble.StackingRegressor([("a", svm.SVR()), ("b", tree.DecisionTreeRegressor())]),
    ),
]


def predict_with_sklearn(estimator, table):
    if hasattr(estimator, "predict_proba"):
        probabilities = estimator.predict_proba(table)
        return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    return getattr(estimator, "decision_function", estimator.predict)(table)


def load_in_memory_and_exported(estimator):
    return load_model(estimator), load_model(export_model(estimator).content)


@pytest.mark.parametrize(("target_type", "estimator"), TREE_CASES, ids=lambda case: str(case)[:40])
def test_tree_estimators_load_as_tree_models(target_type, estimator):
    name = type(estimator).__name__
    table, outcome = make_cohort(
        with_missing=not name.startswith("Gradient"), with_ward=name.startswith("Hist")
    )
    estimator.fit(table, make_target(outcome, target_type))
    for model in load_in_memory_and_exported(estimator):
        assert isinstance(model, TreeModel)
        rows = make_threshold_rows(model, table)
        assert_close(predict_response(model, rows), predict_with_sklearn(estimator, rows), 1e-12)


@pytest.mark.parametrize(
    ("model_class", "target_type", "estimator"), NON_TREE_CASES, ids=lambda case: str(case)[:40]
)
def test_non_tree_estimators_match_sklearn(model_class, target_type, estimator):
    table, outcome = make_cohort(with_missing=False)
    estimator.fit(table, make_target(outcome, target_type))
    has_custom_init = isinstance(estimator, ensemble.GradientBoostingRegressor)
    for model in [load_model(estimator)] if has_custom_init else load_in_memory_and_exported(estimator):
        assert isinstance(model, model_class)
        assert_close(
            predict_response(model, table.iloc[:, ::-1]), predict_with_sklearn(estimator, table), 1e-10
        )


# Forests and single trees support `categorical_features` from scikit-learn 1.10.
CATEGORICAL_SPLIT_ESTIMATORS = [
    estimator_class
    for estimator_class in (
        ensemble.HistGradientBoostingRegressor,
        ensemble.RandomForestRegressor,
        ensemble.ExtraTreesRegressor,
        tree.DecisionTreeRegressor,
    )
    if "categorical_features" in estimator_class().get_params()
]


@pytest.mark.parametrize("estimator_class", CATEGORICAL_SPLIT_ESTIMATORS)
def test_categorical_splits_match_sklearn(estimator_class):
    table, outcome = make_cohort(with_ward=True)
    estimator = estimator_class(categorical_features=["ward"], max_depth=5, random_state=0).fit(
        table, outcome
    )
    for model in load_in_memory_and_exported(estimator):
        assert_close(model.predict(table), estimator.predict(table), 1e-12)


def fit_clinical_pipeline(final_step, **options):
    text_pipeline = make_pipeline(
        SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")
    )
    column_transformer = make_column_transformer(
        (SimpleImputer(), make_column_selector("age|crp")),
        (text_pipeline, ["ward"]),
        (OneHotEncoder(), ["site"]),
        **options,
    )
    table, outcome = make_cohort(with_ward=True)
    table = table.astype({"ward": object}).assign(site=np.arange(len(table)) % 3 + 1)
    return make_pipeline(column_transformer, final_step).fit(table, make_target(outcome, "binary")), table


def test_reads_pipeline_categories_and_excludes_dropped_columns():
    pipeline, table = fit_clinical_pipeline(linear_model.LogisticRegression())
    table.loc[0, "ward"] = "dental"
    reformatted_table = table.drop(columns="sbp").assign(ward=table["ward"].str.upper() + " ")
    for model in load_in_memory_and_exported(pipeline):
        assert model.features == ("age", "ward", "crp", "site")
        assert model.categories["site"] == (1, 2, 3)
        assert_close(model.predict(reformatted_table), pipeline.decision_function(table), 1e-10)


def test_xgboost_treats_unstored_sparse_entries_as_missing():
    pipeline, table = fit_clinical_pipeline(xgb.XGBClassifier(n_estimators=5, n_jobs=1), sparse_threshold=1)
    assert_close(predict_response(load_model(pipeline), table), pipeline.predict_proba(table)[:, 1])


def test_missing_value_error_names_column_and_row():
    table, outcome = make_cohort(with_missing=False)
    model = load_model(linear_model.Ridge().fit(table, outcome))
    table.loc[4, "sbp"] = np.nan
    with pytest.raises(TableError, match="'sbp' has a missing value in row 5"):
        model.predict(table)


@pytest.mark.parametrize(
    "estimator", [ensemble.RandomForestRegressor(), xgb.XGBRegressor(), make_pipeline(PCA(), svm.SVR())]
)
def test_rejects_unfitted_model(estimator):
    with pytest.raises(ModelError, match="fitted"):
        load_model(estimator)


def test_rejects_skops_file_with_untrusted_function_or_file_reader():
    table, outcome = make_cohort(with_missing=False)
    pipeline = make_pipeline(FunctionTransformer(print), svm.SVR().fit(table, outcome))
    with pytest.raises(ModelError, match=r"not trusted.*print"):
        load_model(skops.io.dumps(pipeline))
    pipeline.steps[0] = ("read", CountVectorizer(input="filename"))
    with pytest.raises(ModelError, match="CountVectorizer"):
        load_model(skops.io.dumps(pipeline))


@pytest.mark.parametrize("field", ["children_left", "feature"])
@pytest.mark.parametrize("estimator_class", [ensemble.RandomForestRegressor, ensemble.AdaBoostRegressor])
def test_rejects_skops_file_with_malformed_tree(estimator_class, field):
    estimator = estimator_class(**SMALL_ENSEMBLE_PARAMS).fit(*make_cohort(with_missing=False))
    getattr(estimator.estimators_[1].tree_, field)[0] = 10**6
    with pytest.raises(ModelError, match="malformed"):
        load_model(skops.io.dumps(estimator))


def test_rejects_skops_file_with_missing_support_vectors():
    svm_estimator = svm.SVR().fit(*make_cohort(with_missing=False))
    svm_estimator._dual_coef_ = svm_estimator._dual_coef_[:, :3]
    with pytest.raises(ModelError, match="support vectors"):
        load_model(skops.io.dumps(svm_estimator))
