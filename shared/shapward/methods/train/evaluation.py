"""Evaluation of a trained model's predictions, and construction of the `TrainResult`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray, IntArray
from shapward.errors import format_names
from shapward.execution.computation import ShardOutput
from shapward.execution.task_graph import ResultGetter, Task, TaskList
from shapward.methods.train import feature_screening, metrics, splits
from shapward.methods.train.cohort import Cohort
from shapward.methods.train.confounders import list_unadjusted_features
from shapward.methods.train.diagnostics import list_warnings
from shapward.methods.train.options import TrainOptions
from shapward.methods.train.provenance import build_record, list_changed_libraries
from shapward.methods.train.result import TrainResult
from shapward.methods.train.trainer import FoldModel, Trainer, TrainingPlan


class Evaluation(NamedTuple):
    """The predictions for a model's unseen rows, over all its folds."""

    rows: IntArray
    predictions: FloatArray
    significance_test: dict[str, Any] | None


def add_evaluation_task(tasks: TaskList, cohort: Cohort, training_plan: TrainingPlan) -> Task:
    fold_models = training_plan.fold_models

    def build_evaluation(*outputs: ShardOutput) -> Evaluation:
        rows = np.concatenate([fold_model.evaluation_rows for fold_model in fold_models])
        predictions, baseline = np.full((2, len(cohort.y)), np.nan)
        for fold_model, output in zip(fold_models, outputs, strict=True):
            predictions[fold_model.evaluation_rows] = output["response"]
            baseline[fold_model.evaluation_rows] = cohort.y[
                fold_model.training_rows if len(fold_model.training_rows) else rows
            ].mean()
        subject_rows = cohort.sample_rows(
            np.concatenate(
                [cohort.select_unseen_subject_rows(fold_model.evaluation_rows) for fold_model in fold_models]
            ),
            len(rows),
        )
        outcome = replace(cohort.outcome, values=cohort.y[subject_rows])
        significance_test = metrics.compare_with_baseline(
            outcome, predictions[subject_rows], baseline[subject_rows], training_plan.row_type
        )
        return Evaluation(np.sort(rows), predictions[np.sort(rows)], significance_test)

    return tasks.add_derived_task(
        build_evaluation, *(fold_model.predictions_task for fold_model in fold_models)
    )


def build_train_result(
    options: TrainOptions,
    cohort: Cohort,
    input_hashes: dict[str, str | None],
    training_plan: TrainingPlan,
    evaluation: Evaluation,
    get_result: ResultGetter,
    trainer: Trainer | None,
) -> TrainResult:
    """Compute the metrics, warnings and notes of a model. `trainer` is None for a pretrained model."""
    partitions = _collect_partition_predictions(cohort, training_plan, evaluation, get_result)
    metric_tables = [
        metrics.build_metrics_table(
            cohort.y[rows],
            partition_predictions,
            cohort.outcome_type,
            cohort.subject_indices[rows],
            options.seed,
        )
        for rows, partition_predictions in partitions.values()
    ]
    performance = None
    if evaluation.significance_test is not None:
        primary_metric_row = (
            metric_tables[-1].set_index("metric", drop=False).loc[cohort.outcome_type.primary_metric]
        )
        performance = {
            name: None if pd.isna(value) else value for name, value in primary_metric_row.to_dict().items()
        } | evaluation.significance_test
    fit = (
        get_result(training_plan.final_model.fit_task)
        if training_plan.final_model and training_plan.final_model.fit_task
        else None
    )
    record = build_record(options, input_hashes)
    feature_columns = (
        cohort.feature_columns
        if trainer
        else get_result(training_plan.fold_models[0].model_task).encode_features(cohort.table).T
    )
    return TrainResult(
        task=cohort.outcome_type.training_task,
        design=cohort.design,
        rows=training_plan.row_type,
        metrics=pd.concat(dict(zip(partitions, metric_tables, strict=True)), names=["part"])
        .droplevel(1)
        .reset_index(),
        performance=performance,
        calibration=metrics.build_calibration_table(
            cohort.y[evaluation.rows], evaluation.predictions, cohort.outcome_type
        ),
        predictions=_build_predictions_table(cohort, partitions),
        accounting=_build_row_count_table(cohort, partitions, training_plan.fold_models),
        features=cohort.features,
        left_out=pd.DataFrame(
            list(cohort.excluded_columns.items()), columns=["column", "reason"], dtype="string"
        ),
        search=trainer.build_search_table(training_plan, get_result) if trainer else pd.DataFrame(),
        parameters={**fit.config.parameters, "n_estimators": fit.tree_count} if fit else {},
        cautions=list_warnings(options, cohort, feature_columns, performance),
        record=record,
        model_file=trainer.serialize_final_model(fit) if trainer and fit else None,
        options=options,
        informational_notes=tuple(
            _list_notes(options, cohort, fit and fit.tree_count, list_changed_libraries(options, record))
        ),
    )


_PartitionPredictions = dict[str, tuple[IntArray, FloatArray]]


def _collect_partition_predictions(
    cohort: Cohort, training_plan: TrainingPlan, evaluation: Evaluation, get_result: ResultGetter
) -> _PartitionPredictions:
    """Return (rows, predictions) keyed by partition name. The evaluation partition is the last entry."""
    partitions: _PartitionPredictions = {}
    if final_model := training_plan.final_model:
        predictions = get_result(final_model.predictions_task)["response"]
        is_training = np.isin(final_model.evaluation_rows, final_model.training_rows)
        for name, partition_mask in (("training", is_training), ("validation", ~is_training)):
            if partition_mask.any():
                partitions[name] = final_model.evaluation_rows[partition_mask], predictions[partition_mask]
    evaluation_partition = "test" if training_plan.row_type == "held-out" else training_plan.row_type
    return partitions | {evaluation_partition: (evaluation.rows, evaluation.predictions)}


def _build_predictions_table(cohort: Cohort, partitions: _PartitionPredictions) -> pd.DataFrame:
    partition_names, predictions = np.empty(len(cohort.y), object), np.empty(len(cohort.y))
    for name, (rows, partition_predictions) in partitions.items():
        partition_names[rows], predictions[rows] = name, partition_predictions
    fold_column = {"fold": cohort.partitions + 1} if cohort.design == "k-fold" else {}
    columns = {"part": partition_names, **fold_column, "outcome": cohort.y, "prediction": predictions}
    return pd.DataFrame(columns, cohort.source_table.index)


def _build_row_count_table(
    cohort: Cohort, partitions: _PartitionPredictions, fold_models: Sequence[FoldModel]
) -> pd.DataFrame:
    row_counts = {
        "in the table": cohort.input_row_count,
        "without an outcome": cohort.input_row_count - len(cohort.y),
        "analysed": len(cohort.y),
        "people": int(cohort.subject_indices.max()) + 1,
        **cohort.outcome_type.count_events(cohort.y),
    }
    if cohort.design == "k-fold":
        row_counts |= {
            f"fold {fold_number}": len(fold_model.evaluation_rows)
            for fold_number, fold_model in enumerate(fold_models, 1)
        }
    else:
        row_counts |= {name: len(rows) for name, (rows, _) in partitions.items()}
    return pd.DataFrame(list(row_counts.items()), columns=["step", "rows"])


def _list_notes(
    options: TrainOptions, cohort: Cohort, tree_count: int | None, changed_libraries: list[str]
) -> list[str]:
    notes = [*cohort.outcome.notes, *cohort.outcome_type.list_training_notes(cohort.y)]
    if id_columns := [
        name for name, reason in cohort.excluded_columns.items() if reason == feature_screening.ID_REASON
    ]:
        notes.append(
            f"Left out as ids: {format_names(id_columns)}. `left_out` gives the reason for every column."
        )
    if (repeated_row_count := len(cohort.y) - cohort.subject_indices.max() - 1) > 0:
        grouping_sentence = (
            ""
            if cohort.design == "given" or options.split_by or options.split_column
            else " They stay together."
        )
        notes.append(
            f"{repeated_row_count:,} rows repeat a patient.{grouping_sentence} Tests take one row of each "
            "patient."
        )
        if cohort.subject_columns:
            notes.append(f"Patients are identified by {format_names(cohort.subject_columns)}.")
    if cohort.design == "k-fold":
        notes.append(
            f"Each row is predicted by the one of {cohort.partitions.max() + 1} fold models that never saw "
            "it. The stored model was then trained on all rows."
        )
    elif cohort.design == "holdout" and options.split_by:
        site_count = len(np.unique(cohort.split_units[cohort.get_partition_rows(splits.TEST)]))
        notes.append(
            f"The test rows are {site_count:,} level(s) of {options.split_by!r} that the model never saw."
        )
    if cohort.confounders and cohort.design != "given":
        notes.append(
            f"The features are residuals on {format_names(cohort.confounders)}, around their own means."
        )
        if unadjusted_features := list_unadjusted_features(cohort):
            notes.append(
                f"{format_names(unadjusted_features)} are nominal, take few values or are very skewed, "
                "and were not adjusted: their residuals would reveal the confounders."
            )
        notes += [
            f"{row_count:,} unseen rows have a level of {name!r} that their model was not trained on, which "
            "counts as the average for them."
            for name, row_count in cohort.unseen_confounder_counts.items()
        ]
        if missing_count := int(cohort.table[cohort.confounders].isna().any(axis=1).sum()):
            notes.append(f"{missing_count:,} rows lack a confounder, which counts as the average for them.")
    if tree_count == options.n_estimators:
        notes.append(f"The model was still improving at {tree_count:,} trees. Raise n_estimators to go on.")
    if changed_libraries:
        notes.append(
            f"The record was made with other versions of {format_names(changed_libraries)}, so numbers may "
            "differ."
        )
    return notes
