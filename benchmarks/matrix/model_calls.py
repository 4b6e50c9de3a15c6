"""Model calls and CPU time at equal true error, for Shapward and shapiq's OddSHAP on black-box models.

    python -m benchmarks.matrix.model_calls

A call is one row passed to the model. Each estimator runs with increasing budgets, and its cost at each
target error is interpolated on log scales.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from time import process_time
from typing import NamedTuple

import numpy as np
import xgboost
from scipy.stats import gmean
from sklearn.kernel_ridge import KernelRidge
from sklearn.neural_network import MLPRegressor
from threadpoolctl import threadpool_limits

import shapward
from benchmarks.matrix.equal_error import CountingPredictor
from benchmarks.matrix.workloads import cache_on_disk
from benchmarks.reference_values import PredictFunction, compute_background_reference, estimate_true_error

MODEL_NAMES = ("network", "kernel", "trees")
FEATURE_COUNTS = (14, 30)
BACKGROUND_SIZES = (1, 10, 100, 500)
ROW_COUNT = 4
TARGET_ERRORS = (0.02, 0.01)
TOLERANCES = (0.026, 0.011)
SEED_COUNT = 3


class Measurement(NamedTuple):
    error: float
    calls_per_row: float
    seconds_per_row: float


@cache
def simulate_table(feature_count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(feature_count)
    features = rng.normal(size=(4000, feature_count)) + 0.4 * rng.normal(size=(4000, 2)) @ rng.normal(
        size=(2, feature_count)
    )
    outcome = (
        features @ 0.85 ** np.arange(feature_count)
        + features[:, 0] * features[:, 1]
        + 2 * np.sin(features[:, 2] + features[:, 3])
        + features[:, 4] * (features[:, 5] > 0) * np.sign(features[:, 6])
    )
    return features, outcome + rng.normal(size=4000)


@cache_on_disk
def fit_model(model_name: str, feature_count: int) -> object:
    features, outcome = simulate_table(feature_count)
    if model_name == "kernel":
        return KernelRidge(0.05, kernel="rbf", gamma=0.7 / feature_count).fit(features[:150], outcome[:150])
    if model_name == "network":
        return MLPRegressor(hidden_layer_sizes=(48, 24), max_iter=60, random_state=0).fit(
            features[:2000], outcome[:2000]
        )
    return xgboost.XGBRegressor(n_estimators=80, max_depth=5, learning_rate=0.1, n_jobs=1).fit(
        features[:2000], outcome[:2000]
    )


def get_inputs(
    model_name: str, feature_count: int, background_size: int
) -> tuple[PredictFunction, np.ndarray, np.ndarray]:
    """Return the predict function, the candidate rows to explain and the background."""
    features = simulate_table(feature_count)[0]
    return fit_model(model_name, feature_count).predict, features[2000:3000], features[-background_size:]


@cache_on_disk
def compute_reference(model_name: str, feature_count: int, background_size: int) -> np.ndarray:
    """Return two independent estimates from antithetic permutations, or the exact values of trees twice."""
    predict, rows, background = get_inputs(model_name, feature_count, background_size)
    if model_name == "trees":
        result = shapward.shapley(
            fit_model(model_name, feature_count), rows[:ROW_COUNT], background=background
        )
        return np.array([result.values.to_numpy()] * 2)
    return compute_background_reference(rows[:ROW_COUNT], background, predict)


def explain_with_oddshap(
    predict: PredictFunction, rows: np.ndarray, background: np.ndarray, budget: int
) -> np.ndarray:
    """Return OddSHAP's values from `budget` coalitions per row, each averaged over all of `background`."""
    from shapiq.approximator import OddSHAP

    def explain_row(row_index: int, row: np.ndarray) -> np.ndarray:
        def evaluate_coalitions(coalitions: np.ndarray) -> np.ndarray:
            spliced_rows = np.where(coalitions[:, None], row, background).reshape(-1, len(row))
            return predict(spliced_rows).reshape(len(coalitions), -1).mean(1, dtype=float)

        approximator = OddSHAP(len(row), random_state=row_index)
        return approximator.approximate(budget, evaluate_coalitions).get_n_order_values(1)

    return np.array(list(itertools.starmap(explain_row, enumerate(rows))))


def measure_run(
    case: tuple[str, int, int], explain: Callable[[PredictFunction, np.ndarray, np.ndarray], np.ndarray]
) -> Measurement:
    predict, rows, background = get_inputs(*case)
    counter, start_time = CountingPredictor(predict), process_time()
    values = explain(counter, rows, background)
    seconds = process_time() - start_time
    return Measurement(
        estimate_true_error(values[:ROW_COUNT], compute_reference(*case)),
        counter.prediction_count / len(values),
        seconds / len(values),
    )


@cache_on_disk
def measure_oddshap(model_name: str, feature_count: int, background_size: int) -> list[tuple[float, ...]]:
    measurements = []
    for budget in 6 * feature_count * 2 ** np.arange(6):
        measurement = measure_run(
            (model_name, feature_count, background_size),
            lambda predict, rows, background, budget=int(budget): explain_with_oddshap(
                predict, rows[:ROW_COUNT], background, budget
            ),
        )
        measurements.append(tuple(measurement))
        if measurement.error < min(TARGET_ERRORS):
            break
    return measurements


def measure_shapward(case: tuple[str, int, int], row_count: int) -> Iterator[Measurement]:
    """Yield the RMS error and the mean costs over `SEED_COUNT` seeds, for each of `TOLERANCES`."""
    for tolerance in TOLERANCES:

        def explain(
            predict: PredictFunction, rows: np.ndarray, background: np.ndarray, seed: int, tolerance: float
        ) -> np.ndarray:
            options = {"background": background, "tolerance": tolerance, "seed": seed, "threads": 1}
            return shapward.shapley(predict, rows[:row_count], **options).values.to_numpy()

        errors, calls, seconds = np.transpose(
            [
                measure_run(case, partial(explain, seed=seed, tolerance=tolerance))
                for seed in range(SEED_COUNT)
            ]
        )
        yield Measurement(np.sqrt(np.mean(errors**2)), calls.mean(), np.median(seconds))


def interpolate_costs(measurements: Iterable[tuple[float, ...]], target_error: float) -> np.ndarray:
    """Return the calls and seconds at `target_error`, and at least those of the cheapest measurement.

    Below the smallest measured error, costs are extrapolated in proportion to 1 / error ** 2.
    """
    errors, *costs = np.transpose(sorted(measurements))
    scale_factor = max(errors[0] / target_error, 1) ** 2
    return scale_factor * np.exp(
        [np.interp(np.log(target_error), np.log(errors), np.log(cost)) for cost in costs]
    )


def print_comparison() -> None:
    print("| Model | Features | Background | Error | Calls | OddSHAP's | Ratio | ms | OddSHAP's |")
    print("|---" * 9 + "|")
    call_ratios = []
    for background_size, model_name, feature_count in itertools.product(
        BACKGROUND_SIZES, MODEL_NAMES, FEATURE_COUNTS
    ):
        case = model_name, feature_count, background_size
        measurements = list(measure_shapward(case, ROW_COUNT)), measure_oddshap(*case)
        for target_error in TARGET_ERRORS:
            (calls, seconds), (baseline_calls, baseline_seconds) = (
                interpolate_costs(curve, target_error) for curve in measurements
            )
            call_ratios.append(calls / baseline_calls)
            print(
                f"| {model_name} | {feature_count} | {background_size} | {target_error:.0%} | {calls:,.0f} | "
                f"{baseline_calls:,.0f} | {call_ratios[-1]:.2f} | {1e3 * seconds:.0f} | "
                f"{1e3 * baseline_seconds:.0f} |",
                flush=True,
            )
    print(f"Ratio of calls: geometric mean {gmean(call_ratios):.2f}, maximum {max(call_ratios):.2f}")


if __name__ == "__main__":
    with threadpool_limits(1):
        print_comparison()
