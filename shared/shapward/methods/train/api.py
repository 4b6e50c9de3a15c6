"""The `train` method: XGBoost training with diagnostics and evaluation metrics."""

import numpy as np
import pandas as pd

from shapward.execution.runner import ProgressCallback, run_computation
from shapward.execution.task_graph import ResultGetter, TaskGraph, TaskList
from shapward.methods.model_inputs import TableLike, to_dataframe
from shapward.methods.train.cohort import build_cohort
from shapward.methods.train.evaluation import add_evaluation_task, build_train_result
from shapward.methods.train.options import TrainOptions
from shapward.methods.train.provenance import hash_inputs
from shapward.methods.train.result import TrainResult
from shapward.methods.train.trainer import Trainer
from shapward.options.signatures import OptionValues, expand_options
from shapward.outcomes.parsing import attach_outcome


@expand_options(TrainOptions)
def train(
    data: TableLike,
    outcome: str | pd.Series | np.ndarray | None = None,
    *,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> TrainResult:
    """Train an XGBoost model of a continuous or binary outcome, and evaluate it on unseen rows.

    Parameters
    ----------
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The cohort: its features and its outcome.
    outcome : str, or Series or array of shape (n_rows,)
        The name of the outcome column in `data`, or the outcome of each row.
        Required unless `record` is passed.

    Returns
    -------
    TrainResult
        `metrics` has a row for each metric and partition. The result, or its `model`, can be passed as
        the model of every other function.

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> data["y"] = 3 * data["a"] + data["b"]
    >>> result = shapward.train(data, "y", folds=3, max_depth=2, n_estimators=5)
    >>> result.task, result.design
    ('continuous', 'k-fold')
    """
    table = to_dataframe(data, "data")
    if outcome is not None:
        table, options["outcome"] = attach_outcome(table, outcome)
    return run_computation(prepare_computation(TrainOptions.parse(options), table), threads, progress)


def prepare_computation(options: TrainOptions, data: TableLike) -> TaskGraph[TrainResult]:
    table = to_dataframe(data, "data")
    input_hashes = hash_inputs(options, data=table)
    tasks, cohort = TaskList(), build_cohort(options, table)
    trainer = Trainer(tasks, cohort, options)
    training_plan = trainer.plan_training()
    evaluation_task = add_evaluation_task(tasks, cohort, training_plan)

    def build_result(get_result: ResultGetter) -> TrainResult:
        return build_train_result(
            options, cohort, input_hashes, training_plan, get_result(evaluation_task), get_result, trainer
        )

    return TaskGraph(tasks, build_result)
