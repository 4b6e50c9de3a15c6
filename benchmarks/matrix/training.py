"""`train` and `study` compared with a lower bound: XGBoost's time for the same hyperparameter search."""

from typing import Any

import numpy as np

from benchmarks.harness import Timing, measure_cpu_time
from benchmarks.matrix.cases import BenchmarkJob, CheckResult, register_cases
from benchmarks.matrix.workloads import OUTCOME_COLUMN, MatrixWorkload

FOLD_COUNT = 5
CANDIDATE_DEPTHS = (3, 4, 5)
SEARCH_PARAMETERS = {"eta": 0.05, "subsample": 0.8, "colsample_bynode": 0.8, "nthread": 1}
"""The XGBoost parameters of the default hyperparameter search."""
FIXED_PARAMETERS = {"learning_rate": 0.2, "max_depth": 4, "n_estimators": 200}
"""Large workloads train one model of fixed size, so that the tree count is independent of the row count."""


def get_train_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    fixed_options = (
        FIXED_PARAMETERS | {"early_stopping_rounds": FIXED_PARAMETERS["n_estimators"]}
        if workload.size == "large"
        else {}
    )
    return {"data": workload.labelled_table, "outcome": OUTCOME_COLUMN, **fixed_options}


def get_study_inputs(workload: MatrixWorkload) -> dict[str, Any]:
    return get_train_inputs(workload) | {"groups": workload.groups, "refits": workload.size == "small"}


def time_xgboost(workload: MatrixWorkload) -> Timing:
    """Time XGBoost's training on `workload`. The timing's result is the held-out R² or AUC."""
    import xgboost
    from sklearn.metrics import r2_score, roc_auc_score

    outcome = workload.outcome.to_numpy()
    is_binary = len(np.unique(outcome)) == 2
    parameters = SEARCH_PARAMETERS | {"objective": "binary:logistic" if is_binary else "reg:squarederror"}
    score_function = roc_auc_score if is_binary else r2_score

    def build_matrix(row_mask: np.ndarray) -> Any:
        return xgboost.DMatrix(workload.test[row_mask], outcome[row_mask], enable_categorical=True)

    def evaluate_holdout() -> float:
        split_indices = np.arange(len(outcome)) % 10
        holdout_parameters = parameters | {
            "eta": FIXED_PARAMETERS["learning_rate"],
            "max_depth": FIXED_PARAMETERS["max_depth"],
        }
        evaluation_sets = [(build_matrix(split_indices == 8), "validation")]
        booster = xgboost.train(
            holdout_parameters,
            build_matrix(split_indices < 8),
            FIXED_PARAMETERS["n_estimators"],
            evals=evaluation_sets,
            verbose_eval=0,
        )
        return score_function(outcome[split_indices == 9], booster.predict(build_matrix(split_indices == 9)))

    def run_cross_validation() -> float:
        fold_indices, predictions = np.arange(len(outcome)) % FOLD_COUNT, np.empty(len(outcome))
        for test_fold in range(FOLD_COUNT):
            validation_mask = fold_indices == (test_fold + 1) % FOLD_COUNT
            training_matrix, evaluation_sets = (
                build_matrix((fold_indices != test_fold) & ~validation_mask),
                [(build_matrix(validation_mask), "validation")],
            )
            early_stopping_options = {
                "evals": evaluation_sets,
                "early_stopping_rounds": 50,
                "verbose_eval": 0,
            }
            candidates = [parameters | {"max_depth": depth, "max_bin": 64} for depth in CANDIDATE_DEPTHS]
            fits = [
                (xgboost.train(candidate, training_matrix, 3000, **early_stopping_options), candidate)
                for candidate in candidates
            ]
            best_booster, best_parameters = min(fits, key=lambda fit: fit[0].best_score)
            booster = xgboost.train(
                best_parameters, build_matrix(fold_indices != test_fold), best_booster.best_iteration + 1
            )
            predictions[fold_indices == test_fold] = booster.predict(build_matrix(fold_indices == test_fold))
        return score_function(outcome, predictions)

    return measure_cpu_time(
        evaluate_holdout if workload.size == "large" else run_cross_validation, warm_up=lambda: None
    )


def check_performance(workload: MatrixWorkload, result: Any, baseline_score: float | None) -> CheckResult:
    """Check that `baseline_score` is below the upper confidence limit, because the data splits differ."""
    performance = result.performance
    if baseline_score is None:
        return CheckResult(False, "not compared")
    return CheckResult(
        baseline_score < performance["upper"],
        f"{performance['metric']} {performance['value']:.2f} against {baseline_score:.2f}",
    )


BASELINES = {"XGBoost's training": time_xgboost}

register_cases(
    BenchmarkJob(
        "train",
        "train",
        input_builder=get_train_inputs,
        baselines=BASELINES,
        validator=check_performance,
        target_speedup=None,
    ),
    small_workloads=["categories"],
    large_workloads=["missing"],
    extra_workloads=["classifier"],
)
register_cases(
    BenchmarkJob(
        "study",
        "study",
        input_builder=get_study_inputs,
        baselines=BASELINES,
        validator=check_performance,
        target_speedup=None,
    ),
    small_workloads=["missing"],
    large_workloads=["classifier"],
)
