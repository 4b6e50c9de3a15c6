"""The paper's eight refits: four on disjoint row partitions, and four with modified hyperparameters."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shapward.array_types import IntArray
from shapward.methods.train import splits
from shapward.methods.train.boosting import FitConfig, FitResult
from shapward.methods.train.trainer import Trainer, TrainingPlan

PARTITION_COUNT = 4

_HYPERPARAMETER_CHANGES = {
    "half rate": (0.5, 0),
    "double rate": (2, 0),
    "shallower": (1, -1),
    "deeper": (1, 1),
}


class Refit(NamedTuple):
    name: str
    analysis_type: str
    training_plan: TrainingPlan


def plan_refits(trainer: Trainer, main_plan: TrainingPlan) -> Iterator[Refit]:
    """Yield the refits lazily, so that the analysis tasks of each refit directly follow its fit tasks."""
    for name, hyperparameter_change in _HYPERPARAMETER_CHANGES.items():
        yield Refit(name, "sensitivity", _plan_sensitivity_refit(trainer, main_plan, *hyperparameter_change))
    for partition_number, rows in enumerate(_partition_training_rows(trainer), 1):
        yield Refit(f"part {partition_number}", "robustness", _plan_partition_refit(trainer, main_plan, rows))


def _partition_training_rows(trainer: Trainer) -> list[IntArray]:
    cohort, rows = trainer.cohort, trainer.cohort.fitting_rows
    candidate_units = (cohort.split_units[rows], cohort.subject_indices[rows], rows)
    split_units = next(
        (split_units for split_units in candidate_units if len(np.unique(split_units)) >= PARTITION_COUNT),
        rows,
    )
    partitions = splits.assign_partitions(
        split_units, cohort.strata[rows], [1] * PARTITION_COUNT, np.random.default_rng([cohort.seed, 4])
    )
    return [rows[partitions == partition] for partition in np.unique(partitions)]


def _plan_partition_refit(trainer: Trainer, main_plan: TrainingPlan, rows: IntArray) -> TrainingPlan:
    """Plan a refit on `rows`, evaluated on the test rows (holdout) or the other three partitions (k-fold)."""
    assert main_plan.final_model and main_plan.final_model.fit_task
    cohort = trainer.cohort
    unseen_rows = (
        main_plan.fold_models[0].evaluation_rows
        if cohort.design == "holdout"
        else np.setdiff1d(cohort.fitting_rows, rows)
    )
    config_task = trainer.tasks.add_derived_task(
        lambda fit: replace(fit.config, training_rows=rows), main_plan.final_model.fit_task
    )
    return TrainingPlan(
        [
            trainer.add_fold_model(
                trainer.add_fit_task(trainer.build_typical_config(rows), config_task), rows, unseen_rows
            )
        ],
        "held-out",
    )


def _plan_sensitivity_refit(
    trainer: Trainer, main_plan: TrainingPlan, rate_factor: float, depth_increment: int
) -> TrainingPlan:
    fold_models = []
    for fold_model in main_plan.fold_models:
        assert fold_model.fit_task
        config_task = trainer.tasks.add_derived_task(
            partial(_modify_fit_config, rate_factor, depth_increment), fold_model.fit_task
        )
        fit_task = trainer.add_fit_task(trainer.build_typical_config(fold_model.training_rows), config_task)
        fold_models.append(
            trainer.add_fold_model(fit_task, fold_model.training_rows, fold_model.evaluation_rows)
        )
    if trainer.cohort.design != "holdout":
        return TrainingPlan(fold_models, main_plan.row_type)
    return TrainingPlan(fold_models, main_plan.row_type, fold_models[0])


def _modify_fit_config(rate_factor: float, depth_increment: int, fit: FitResult) -> FitConfig:
    config, original_parameters = fit.config, fit.config.parameters
    modified_parameters = {
        "learning_rate": min(original_parameters["learning_rate"] * rate_factor, 1),
        "max_depth": max(original_parameters["max_depth"] + depth_increment, 1),
    }
    # Without early stopping, scale the round count inversely to the learning rate.
    max_rounds = (
        config.max_rounds
        if config.validation_rows is not None
        else max(round(config.max_rounds / rate_factor), 1)
    )
    return replace(config, parameters={**original_parameters, **modified_parameters}, max_rounds=max_rounds)
