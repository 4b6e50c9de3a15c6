"""Study inputs for a pretrained model, which is explained and tested but not refitted."""

from dataclasses import replace

import numpy as np
import pandas as pd

from shapward.errors import ModelError, OptionError, format_names
from shapward.execution.task_graph import TaskList
from shapward.methods.study.options import StudyOptions
from shapward.methods.train import splits
from shapward.methods.train.cohort import Cohort, resolve_column_names, select_rows_with_outcome
from shapward.methods.train.options import TrainOptions
from shapward.methods.train.trainer import TrainingPlan, add_prediction_task
from shapward.models.base import Model
from shapward.models.verification import verify_model
from shapward.outcomes.base import TrainableOutcomeType
from shapward.outcomes.parsing import get_outcome_column, read_outcome
from shapward.outcomes.registry import TYPES_BY_MODEL_TASK
from shapward.tables.subject_ids import identify_subjects

_NON_TRAINING_OPTIONS = {"outcome", "positive", "groups", "id_column", "subject_column", "seed", "record"}


def prepare_pretrained_model(
    options: StudyOptions, data: pd.DataFrame, pretrained_model: Model, tasks: TaskList
) -> tuple[Cohort, TrainingPlan, Model]:
    """Validate `pretrained_model` against `data`. Return the cohort, the plan and the bound model."""
    training_options = options.model_dump(exclude_defaults=True).keys() & TrainOptions.model_fields.keys()
    if training_options := training_options - _NON_TRAINING_OPTIONS:
        raise OptionError(
            f"The options {format_names(sorted(training_options))} apply only to training. Omit them when "
            "`model` is passed."
        )
    column = get_outcome_column(data, options.outcome)
    table = pretrained_model.normalize_table(data.rename(columns=str))
    model = pretrained_model.bind_tables(
        table,
        ignored_columns=[
            name for name in (str(column.name), options.id_column, options.subject_column) if name
        ],
    )
    outcome_type = TYPES_BY_MODEL_TASK.get(model.task)
    if model.n_outputs > 1 or not (isinstance(outcome_type, TrainableOutcomeType) or model.task == "unknown"):
        raise ModelError(
            f"`model` must be a single-output regressor or a binary classifier, got {model.objective}."
        )
    if str(column.name) in model.features:
        raise OptionError(f"outcome={options.outcome!r} is a feature of `model`. Select a different column.")
    model = verify_model(model, [table], [model.encode_features(table)], requires_prediction_column=True)
    outcome = read_outcome(column, outcome_type, positive=options.positive, classes=model.classes)
    source_table, id_column, outcome = select_rows_with_outcome(table, options.id_column, outcome)

    if (training_mask := model.compute_training_mask(source_table)) is None and options.rows is None:
        raise OptionError(
            "`rows` is required with `model`: pass rows='held-out' if the model was not trained on the "
            "rows of `data`, otherwise rows='training'."
        )
    partitions = np.full(len(source_table), splits.TRAINING if options.rows == "training" else splits.TEST)
    subject_indices, subject_columns = identify_subjects(source_table, id_column, options.subject_column)
    if training_mask is not None:
        partitions[np.isin(subject_indices, subject_indices[training_mask])] = splits.TRAINING
    confounder_step = model.training_metadata and model.training_metadata.confounders
    confounders = (
        resolve_column_names(confounder_step.columns, source_table, "model.training.confounders")
        if confounder_step
        else []
    )
    cohort = Cohort(
        source_table=source_table,
        input_row_count=len(data),
        outcome=outcome,
        subject_indices=subject_indices,
        subject_columns=subject_columns,
        split_units=subject_indices,
        strata=np.zeros(len(source_table), int),
        design="given",
        partitions=partitions,
        features=list(model.features),
        categories={name: list(categories) for name, categories in model.categories.items()},
        confounders=confounders,
        excluded_columns={
            name: "not a feature of the model" for name in source_table if name not in model.features
        },
        seed=options.seed,
    )
    # Remove the class labels: the cohort's outcome is already encoded with 1 for the positive class.
    model = replace(model, classes=None) if model.classes else model
    model_task = tasks.add_derived_task(lambda: model)
    training_rows, test_rows = (
        cohort.get_partition_rows(splits.TRAINING),
        cohort.get_partition_rows(splits.TEST),
    )
    final_model = (
        add_prediction_task(tasks, cohort, model_task, training_rows, training_rows)
        if len(training_rows)
        else None
    )
    if final_model and not len(test_rows):
        return cohort, TrainingPlan([final_model], "training"), model
    return (
        cohort,
        TrainingPlan(
            [add_prediction_task(tasks, cohort, model_task, training_rows, test_rows)],
            "held-out",
            final_model,
        ),
        model,
    )
