"""The tasks that explain and test a model. The main model and each refit use the same pipeline."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.execution.task_graph import Task, TaskList
from shapward.games.dependence_fit import DependenceFit
from shapward.methods.interactions import api
from shapward.methods.interactions.options import InteractionsOptions
from shapward.methods.patterns.api import PatternsComputation
from shapward.methods.patterns.options import PatternsOptions
from shapward.methods.sage import api as sage
from shapward.methods.sage.options import SageOptions
from shapward.methods.shapley import api as shapley
from shapward.methods.shapley.options import ShapleyOptions
from shapward.methods.study import fold_pooling
from shapward.methods.study.options import StudyOptions
from shapward.methods.train.cohort import Cohort
from shapward.methods.train.evaluation import Evaluation
from shapward.methods.train.trainer import TrainingPlan
from shapward.methods.validity.api import ValidityComputation
from shapward.methods.validity.options import ValidityOptions
from shapward.methods.value_inputs.loading import load_explained_values
from shapward.methods.value_inputs.options import ValuesOptions
from shapward.methods.value_inputs.outcome_test_shards import ValidatedValues
from shapward.models.base import Model
from shapward.outcomes.case_level import CASE_LEVEL_ATTRIBUTE
from shapward.statistics.outcome_test import OutcomeTest

MAX_EXPLAINED_TRAINING_ROWS = 250
"""The sample size of the paper. The training rows are explained only to compare rankings."""

_SECONDS_PER_ROW = {
    "marginal": 3e-4,
    "conditional": 5e-3,
    "sage": 1e-3,
    "sage_groups": 1e-3,
    "interactions": 5e-4,
}
"""The estimated time per row of each method, used to weight the progress fraction."""


@dataclass(frozen=True, eq=False)
class AnalysisTasks:
    training_plan: TrainingPlan
    evaluation_task: Task
    ranking_tasks: dict[tuple[str, str], Task]
    """Keyed by (method, "unseen" or "training")."""
    validity_tasks: dict[str, Task]


class _SkippedOutcomeTest(OutcomeTest):
    """A test that is skipped because the model is at chance: any significant result would be spurious."""

    skip_reason = "the model is no better than chance in rows that it did not see"


@dataclass(frozen=True, eq=False)
class StudyPipeline:
    tasks: TaskList
    cohort: Cohort
    options: StudyOptions
    background: pd.DataFrame
    groups: dict[str, list[str]] | None
    main_evaluation_task: Task
    """The task whose result is the main model's `Evaluation`."""
    dependence_task: Task
    """The task whose result is the `DependenceFit` that all conditional values share."""
    tolerance_factor: float = 1
    """The multiplier of `options.tolerance` for conditional Shapley values."""

    def add_analysis_tasks(self, training_plan: TrainingPlan, evaluation_task: Task) -> AnalysisTasks:
        ranking_tasks = {}
        for method in ("marginal", "conditional"):
            factory = partial(self.prepare_shapley, method)
            ranking_tasks[method, "unseen"] = self._add_pooled_task(
                training_plan, method, factory, fold_pooling.pool_shapley_results
            )
            if final_model := training_plan.final_model:
                rows = self.cohort.sample_rows(final_model.training_rows, MAX_EXPLAINED_TRAINING_ROWS)
                ranking_tasks[method, "training"] = self._add_method_task(
                    method, factory, final_model.model_task, rows
                )
        for method, groups in (("sage", None), ("sage_groups", self.groups)):
            if method == "sage" or groups:
                ranking_tasks[method, "unseen"] = self._add_pooled_task(
                    training_plan, method, partial(self.prepare_sage, groups), fold_pooling.pool_sage_results
                )
        validity_tasks = {
            method: self.tasks.add_task(
                partial(self._prepare_validity, training_plan),
                self.main_evaluation_task,
                ranking_tasks[method, "unseen"],
                cost=0.2,
            )
            for method in ("marginal", "conditional")
        }
        return AnalysisTasks(training_plan, evaluation_task, ranking_tasks, validity_tasks)

    def add_interactions_task(self, training_plan: TrainingPlan) -> Task:
        return self._add_pooled_task(
            training_plan, "interactions", self.prepare_interactions, fold_pooling.pool_interaction_results
        )

    def add_patterns_task(self, training_plan: TrainingPlan, values_task: Task) -> Task:
        return self.tasks.add_task(
            partial(self._prepare_patterns, training_plan), self.main_evaluation_task, values_task, cost=2
        )

    def select_explained_rows(
        self, training_plan: TrainingPlan, max_rows: int | None = None
    ) -> list[tuple[Task, IntArray]]:
        """Return (model task, rows to explain) for each fold, with at most `max_rows` rows in total."""
        unseen_rows = np.concatenate([fold_model.evaluation_rows for fold_model in training_plan.fold_models])
        rows = self.cohort.sample_rows(
            np.sort(unseen_rows), min(max_rows or len(unseen_rows), self.options.explained_rows)
        )
        fold_rows = [
            (fold_model.model_task, np.intersect1d(fold_model.evaluation_rows, rows))
            for fold_model in training_plan.fold_models
        ]
        return [
            (model_task, explained_rows) for model_task, explained_rows in fold_rows if len(explained_rows)
        ]

    def prepare_shapley(
        self, method: Any, rows: IntArray, model: Model, dependence_fit: DependenceFit | None = None
    ) -> shapley.ShapleyComputation:
        options = ShapleyOptions(
            method=method,
            groups=self.groups if method == "conditional" else None,
            tolerance=min(self.options.tolerance * self.tolerance_factor, 1),
            seed=self.options.seed,
        )
        return shapley.prepare_computation(
            options, model, self.cohort.table.iloc[rows], self.background, dependence_fit
        )

    def prepare_sage(self, groups: dict[str, list[str]] | None, rows: IntArray, model: Model) -> Any:
        cohort, tolerance = self.cohort, self.options.tolerance / 2
        options = SageOptions(
            outcome=cohort.outcome.name, groups=groups, tolerance=tolerance, seed=cohort.seed
        )
        return sage.prepare_computation(
            options, model, cohort.table.iloc[rows], self.background, self._get_outcome(rows)
        )

    def prepare_interactions(self, rows: IntArray, model: Model) -> api.InteractionsComputation:
        return api.prepare_computation(
            InteractionsOptions(), model, self.cohort.table.iloc[rows], self.background
        )

    def _add_method_task(
        self, method: str, factory: Callable[..., Any], model_task: Task, rows: IntArray
    ) -> Task:
        cost_factor = np.sqrt(len(self.cohort.y) / 1000) * min(len(self.cohort.features) / 150, 1)
        dependencies = (model_task, self.dependence_task) if method == "conditional" else (model_task,)
        return self.tasks.add_task(
            partial(factory, rows),
            *dependencies,
            cost=0.05 + _SECONDS_PER_ROW[method] * len(rows) * cost_factor,
        )

    def _add_pooled_task(
        self,
        training_plan: TrainingPlan,
        method: str,
        factory: Callable[..., Any],
        pool_results: Callable[..., Any],
    ) -> Task:
        fold_rows = self.select_explained_rows(training_plan)
        row_order = np.argsort(np.concatenate([rows for _, rows in fold_rows]))
        fold_tasks = (
            self._add_method_task(method, factory, model_task, rows) for model_task, rows in fold_rows
        )
        return self.tasks.add_derived_task(partial(pool_results, row_order), *fold_tasks)

    def _get_outcome(self, rows: IntArray) -> pd.Series:
        cohort = self.cohort
        outcome = pd.Series(cohort.y[rows], cohort.source_table.index[rows], name=cohort.outcome.name)
        outcome.attrs[CASE_LEVEL_ATTRIBUTE] = cohort.outcome.case_level
        return outcome

    def _build_validated_values(
        self, options: ValuesOptions, training_plan: TrainingPlan, main_evaluation: Evaluation, values: Any
    ) -> ValidatedValues:
        rows = np.sort(np.concatenate([rows for _, rows in self.select_explained_rows(training_plan)]))
        explained_values = load_explained_values(options.model_copy(update={"outcome": None}), None, values)
        explained_values.features.attrs = {"value_labels": self.cohort.table.attrs["value_labels"]}
        # Derive the mask from the study's split, which distinguishes subjects with identical features.
        training_subject_mask = ~np.isin(
            rows,
            np.concatenate(
                [
                    self.cohort.select_unseen_subject_rows(fold_model.evaluation_rows)
                    for fold_model in training_plan.fold_models
                ]
            ),
        )
        validated_values = ValidatedValues(
            options,
            replace(explained_values, outcome=self._get_outcome(rows), training_mask=training_subject_mask),
            {},
        )
        if main_evaluation.significance_test and not main_evaluation.significance_test["better_than_chance"]:
            outcome_test = validated_values.outcome_test
            validated_values.outcome_test = _SkippedOutcomeTest(
                outcome_test.values,
                outcome_test.player_features,
                outcome_test.outcome,
                outcome_test.row_origin,
                outcome_test.is_conditional,
            )
        return validated_values

    def _prepare_validity(
        self, training_plan: TrainingPlan, main_evaluation: Evaluation, values: Any
    ) -> ValidityComputation:
        options = ValidityOptions(
            outcome=self.cohort.outcome.name, rows=training_plan.row_type, fdr=self.options.fdr
        )
        return ValidityComputation(
            options, self._build_validated_values(options, training_plan, main_evaluation, values)
        )

    def _prepare_patterns(
        self, training_plan: TrainingPlan, main_evaluation: Evaluation, values: Any
    ) -> PatternsComputation:
        study_options, cohort = self.options, self.cohort
        outcome_name = cohort.outcome.name
        options = PatternsOptions(
            outcome=outcome_name,
            rows=training_plan.row_type,
            fdr=study_options.fdr,
            label=study_options.label or study_options.labels.get(outcome_name),
            labels={
                column: text for column, text in study_options.labels.items() if column in cohort.features
            },
            units={column: text for column, text in study_options.units.items() if column in cohort.features},
            value_units=self._get_value_units(),
        )
        return PatternsComputation(
            options, self._build_validated_values(options, training_plan, main_evaluation, values)
        )

    def _get_value_units(self) -> str | None:
        if self.cohort.design == "given":  # The margin of a pretrained model has an unknown scale.
            return None
        return self.cohort.outcome_type.margin_units or self.options.units.get(self.cohort.outcome.name)
