"""The training tasks: the hyperparameter search, the final model and, for k-fold, one model per fold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.execution.computation import ShardOutput
from shapward.execution.task_graph import ResultGetter, SingleShardComputation, Task, TaskList
from shapward.methods.train import grid_search
from shapward.methods.train.boosting import BoostingComputation, FitConfig, FitResult
from shapward.methods.train.cohort import Cohort
from shapward.methods.train.confounders import fit_confounders
from shapward.methods.train.options import TrainOptions
from shapward.methods.train.splits import TEST, TRAINING, VALIDATION
from shapward.models.base import Model
from shapward.models.loading import load_model
from shapward.models.training_metadata import (
    TrainingMetadata,
    compute_id_digests,
    compute_row_digests,
    pack_digests,
)


@dataclass(frozen=True, eq=False)
class FoldModel:
    """The tasks of one model, with its training rows and evaluation rows."""

    model_task: Task
    evaluation_rows: IntArray
    training_rows: IntArray
    predictions_task: Task
    """The task that predicts `evaluation_rows`."""
    fit_task: Task | None = None


@dataclass(frozen=True, eq=False)
class TrainingPlan:
    fold_models: list[FoldModel]
    """One model per fold for a k-fold design, otherwise a single model."""
    row_type: Literal["held-out", "out-of-fold", "training"]
    final_model: FoldModel | None = None
    """The model fitted on all training rows. Its `evaluation_rows` are its training and validation rows."""
    search_tasks: Sequence[Sequence[Task]] = ()
    """The fit tasks of the search, indexed by [fold][candidate]."""


class Trainer:
    def __init__(self, tasks: TaskList, cohort: Cohort, options: TrainOptions) -> None:
        self.tasks, self.cohort, self.options = tasks, cohort, options
        self.candidates = grid_search.list_candidates(options)

    def plan_training(self) -> TrainingPlan:
        return self._plan_holdout() if self.cohort.design == "holdout" else self._plan_cross_validation()

    def add_fit_task(self, typical_config: FitConfig, config_task: Task) -> Task:
        """Add a fit task configured by the result of `config_task`. `typical_config` sets its cost."""
        return self.tasks.add_task(
            partial(BoostingComputation, self.cohort),
            config_task,
            cost=self._estimate_fit_seconds(typical_config),
        )

    def add_fold_model(self, fit_task: Task, training_rows: IntArray, evaluation_rows: IntArray) -> FoldModel:
        model_task = self.tasks.add_derived_task(self._load_fitted_model, fit_task)
        return replace(
            add_prediction_task(self.tasks, self.cohort, model_task, training_rows, evaluation_rows),
            fit_task=fit_task,
        )

    def build_config(
        self, rows: IntArray, validation_rows: IntArray | None = None, candidate_index: int = 0
    ) -> FitConfig:
        options = self.options
        parameters = self.candidates[candidate_index]
        return FitConfig(
            rows, parameters, options.n_estimators, validation_rows, options.early_stopping_rounds
        )

    def build_typical_config(self, rows: IntArray) -> FitConfig:
        """Return a config for `rows` that estimates the cost of a task whose config is not yet known."""
        return self.build_config(rows, rows)

    def build_search_table(self, training_plan: TrainingPlan, get_result: ResultGetter) -> pd.DataFrame:
        fits = [
            [get_result(task) for task in candidate_tasks]
            for candidate_tasks in zip(*training_plan.search_tasks, strict=True)
        ]
        losses = [np.concatenate([fit.validation_losses for fit in fold_fits]) for fold_fits in fits]
        return pd.DataFrame(self.candidates).assign(
            trees=[_compute_median_tree_count(fold_fits) for fold_fits in fits],
            loss=[row_losses.mean() for row_losses in losses],
            chosen=np.arange(len(fits)) == grid_search.select_candidate(self.candidates, losses),
        )

    def serialize_final_model(self, fit: FitResult) -> bytes:
        """Serialize `fit` with the class labels and the digests of its seen rows, for use by later jobs."""
        cohort, config = self.cohort, fit.config
        fitting_rows = (
            config.training_rows
            if config.validation_rows is None
            else np.union1d(config.training_rows, config.validation_rows)
        )
        digests = [
            digest
            for block in cohort.split_into_blocks(fitting_rows)
            for digest in compute_row_digests(cohort.get_encoded_rows(block))
        ]
        ids = cohort.source_table.index[fitting_rows]
        extra_metadata: dict[str, object] = {"classes": cohort.classes, "rows": pack_digests(digests)}
        extra_metadata |= {
            "missing_codes": cohort.missing_codes,
            "quantities": cohort.quantity_formats,
            "spellings": cohort.spellings,
        }
        if len(set(digests)) < 0.95 * ids.nunique() and ids.name in cohort.source_table:
            extra_metadata |= {"id_column": ids.name, "ids": pack_digests(compute_id_digests(ids))}
        return fit.serialize_model(self._build_training_metadata(fit).model_copy(update=extra_metadata))

    def _plan_holdout(self) -> TrainingPlan:
        training_rows, validation_rows, test_rows = (
            self.cohort.get_partition_rows(partition) for partition in (TRAINING, VALIDATION, TEST)
        )
        fits = self._add_search_tasks(training_rows, validation_rows)
        best_fit_task = self.tasks.add_derived_task(lambda *fits: fits[self._select_candidate([fits])], *fits)
        # Load the serialized model, whose row digests mark the values of training rows as seen.
        model_task = self.tasks.add_derived_task(
            lambda fit: replace(load_model(self.serialize_final_model(fit)), classes=None), best_fit_task
        )
        fitting_rows = self.cohort.get_partition_rows(TRAINING, VALIDATION)
        test_model, final_model = (
            add_prediction_task(self.tasks, self.cohort, model_task, training_rows, evaluation_rows)
            for evaluation_rows in (test_rows, fitting_rows)
        )
        return TrainingPlan(
            [replace(test_model, fit_task=best_fit_task)],
            "held-out",
            replace(final_model, fit_task=best_fit_task),
            [fits],
        )

    def _plan_cross_validation(self) -> TrainingPlan:
        """Plan k-fold training. Each model is tuned on the next fold, independently of its test fold."""
        partitions, fold_indices = self.cohort.partitions, range(self.cohort.partitions.max() + 1)
        search_tasks, fold_models = [], []
        for fold in fold_indices:
            validation_fold = (fold + 1) % len(fold_indices)
            rows = np.flatnonzero((partitions != fold) & (partitions != validation_fold))
            search_tasks.append(self._add_search_tasks(rows, self.cohort.get_partition_rows(validation_fold)))
        for fold in fold_indices:
            rows = np.flatnonzero(partitions != fold)
            fold_models.append(
                self.add_fold_model(
                    self._add_tuned_fit_task(rows, [search_tasks[fold]]),
                    rows,
                    self.cohort.get_partition_rows(fold),
                )
            )
        rows = np.arange(len(partitions))
        fit = self._add_tuned_fit_task(rows, search_tasks)
        model_task = self.tasks.add_derived_task(
            lambda fit: replace(load_model(self.serialize_final_model(fit)), classes=None), fit
        )
        final_model = replace(
            add_prediction_task(self.tasks, self.cohort, model_task, rows, rows), fit_task=fit
        )
        return TrainingPlan(fold_models, "out-of-fold", final_model, search_tasks)

    def _add_search_tasks(self, rows: IntArray, validation_rows: IntArray) -> list[Task]:
        configs = [self.build_config(rows, validation_rows, i) for i in range(len(self.candidates))]
        return [
            self.tasks.add_task(
                partial(BoostingComputation, self.cohort, config), cost=self._estimate_fit_seconds(config)
            )
            for config in configs
        ]

    def _add_tuned_fit_task(self, rows: IntArray, search_tasks: Sequence[Sequence[Task]]) -> Task:
        """Add a task that fits `rows` with the best candidate and median tree count of `search_tasks`."""
        candidate_count = len(self.candidates)

        def build_best_config(*fits: FitResult) -> FitConfig:
            best_index = self._select_candidate(
                [
                    fits[start_index : start_index + candidate_count]
                    for start_index in range(0, len(fits), candidate_count)
                ]
            )
            return FitConfig(
                rows,
                self.candidates[best_index],
                _compute_median_tree_count(fits[best_index::candidate_count]),
            )

        return self.add_fit_task(
            self.build_typical_config(rows),
            self.tasks.add_derived_task(
                build_best_config, *(fit for fold_tasks in search_tasks for fit in fold_tasks)
            ),
        )

    def _select_candidate(self, searches: Sequence[Sequence[FitResult]]) -> int:
        losses = [
            np.concatenate([fit.validation_losses for fit in fold_fits])
            for fold_fits in zip(*searches, strict=True)
        ]
        return grid_search.select_candidate(self.candidates, losses)

    def _estimate_fit_seconds(self, config: FitConfig) -> float:
        return config.expected_rounds * config.estimate_round_seconds(len(self.cohort.features))

    def _build_training_metadata(self, fit: FitResult) -> TrainingMetadata:
        cohort = self.cohort
        return TrainingMetadata(
            features=cohort.features,
            levels={name: cohort.categories[name] for name in cohort.features if name in cohort.categories},
            confounders=fit_confounders(cohort, fit.config.training_rows),
        )

    def _load_fitted_model(self, fit: FitResult) -> Model:
        return replace(load_model(fit.serialize_model(self._build_training_metadata(fit))), origin=None)


def add_prediction_task(
    tasks: TaskList, cohort: Cohort, model: Task, training_rows: IntArray, rows: IntArray
) -> FoldModel:
    def compute_predictions(model: Model) -> ShardOutput:
        margins = [
            model.predict_margin(model.encode_features(cohort.table.iloc[block]))
            for block in cohort.split_into_blocks(rows)
        ]
        return {"response": model.compute_response(np.concatenate(margins))[:, 0]}

    predictions_task = tasks.add_task(
        lambda model: SingleShardComputation(partial(compute_predictions, model)), model, cost=0.02
    )
    return FoldModel(model, rows, training_rows, predictions_task)


def _compute_median_tree_count(fits: Sequence[FitResult]) -> int:
    return round(float(np.median([fit.tree_count for fit in fits])))
