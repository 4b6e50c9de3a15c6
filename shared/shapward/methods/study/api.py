"""The `study` method: the complete analysis of the brain-Shapley paper, for any clinical table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.errors import OptionError
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.execution.task_graph import ResultGetter, Task, TaskGraph, TaskList
from shapward.groups.brain_regions import brain_groups
from shapward.groups.players import resolve_players
from shapward.methods.model_inputs import TableLike, to_dataframe
from shapward.methods.shapley.api import prepare_dependence_fit
from shapward.methods.shapley.options import ShapleyOptions
from shapward.methods.study import edge_stability, rank_stability
from shapward.methods.study.options import StudyOptions
from shapward.methods.study.pipeline import AnalysisTasks, StudyPipeline
from shapward.methods.study.pretrained_model import prepare_pretrained_model
from shapward.methods.study.refits import Refit, plan_refits
from shapward.methods.study.result import StudyResult
from shapward.methods.train import metrics, splits
from shapward.methods.train.cohort import Cohort, build_cohort, resolve_column_names
from shapward.methods.train.evaluation import add_evaluation_task, build_train_result
from shapward.methods.train.provenance import hash_inputs
from shapward.methods.train.trainer import Trainer
from shapward.models.base import Model, TreeModel
from shapward.models.loading import load_model
from shapward.models.schema.conventions import share_declared_codes
from shapward.models.split_tree_model import SplitTreeModel
from shapward.options.signatures import OptionValues, expand_options
from shapward.outcomes.parsing import attach_outcome

MAX_UNGROUPED_FEATURES, CLUSTER_COUNT = 32, 16
"""Without `groups`, more than MAX_UNGROUPED_FEATURES features form about CLUSTER_COUNT groups."""
MAX_CLUSTERING_ROWS = 20_000
"""The maximum number of rows from which the feature correlations are estimated for clustering."""


@expand_options(StudyOptions)
def study(
    data: TableLike,
    outcome: str | pd.Series | np.ndarray | None = None,
    *,
    model: Any = None,
    background: TableLike | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> StudyResult:
    """Train a model, explain it, test the findings, and measure their stability in eight refits.

    Parameters
    ----------
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The cohort: its features and its outcome.
    outcome : str, or Series or array of shape (n_rows,)
        The name of the outcome column in `data`, or the outcome of each row.
        Required unless `record` is passed.
    model : model, path or callable
        A pretrained model. If it is passed, nothing is trained or refitted.
    background : DataFrame, array or path of shape (n_background_rows, n_columns)
        With `model`: the reference population. Default: rows of `data`.

    Returns
    -------
    StudyResult
        The results of all stages, such as `training`, `marginal` and `conditional`.

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> data["y"] = 3 * data["a"] + data["b"]
    >>> result = shapward.study(data, "y", folds=3, max_depth=2, n_estimators=5, refits=False)
    >>> result.marginal.values.shape
    (100, 2)
    """
    table = to_dataframe(data, "data")
    if outcome is not None:
        table, options["outcome"] = attach_outcome(table, outcome)
    return run_computation(
        prepare_computation(StudyOptions.parse(options), table, model, background), threads, progress
    )


def prepare_computation(
    options: StudyOptions, data: TableLike, model: Any = None, background: TableLike | None = None
) -> TaskGraph[StudyResult]:
    """Validate the inputs and return the task graph of the study. Train a model if `model` is None."""
    table, tasks, trainer = to_dataframe(data, "data"), TaskList(), None
    pretrained_model = None if model is None else load_model(model)
    background_table = None if background is None else to_dataframe(background, "background")
    input_hashes = hash_inputs(options, data=table, model=pretrained_model, background=background_table)
    if background_table is not None:
        table, background_table = share_declared_codes(table, background_table)
    if pretrained_model is None:
        if options.rows or background_table is not None:
            raise OptionError(
                "`rows` and `background` require `model`. Pass a pretrained model, or omit both options."
            )
        cohort = build_cohort(options, table)
        trainer = Trainer(tasks, cohort, options)
        training_plan = trainer.plan_training()
    else:
        cohort, training_plan, pretrained_model = prepare_pretrained_model(
            options, table, pretrained_model, tasks
        )
    for option_name in ("labels", "units"):
        texts_by_column = getattr(options, option_name)
        resolved_texts = dict(
            zip(
                resolve_column_names(texts_by_column, cohort.source_table, option_name),
                texts_by_column.values(),
                strict=True,
            )
        )
        options = options.model_copy(update={option_name: resolved_texts})
    reference_table = (
        cohort.table.iloc[_select_reference_rows(cohort)] if background_table is None else background_table
    )
    background_table = _select_background(options, cohort, background_table)
    groups, notes = _select_groups(options, cohort, pretrained_model, background_table)
    evaluation_task = add_evaluation_task(tasks, cohort, training_plan)
    dependence_options = ShapleyOptions(method="conditional", groups=groups, seed=options.seed)
    dependence_task = tasks.add_task(
        partial(prepare_dependence_fit, dependence_options, table=reference_table),
        training_plan.fold_models[0].model_task,
        cost=2,
    )
    pipeline = StudyPipeline(
        tasks, cohort, options, background_table, groups, evaluation_task, dependence_task
    )
    if pretrained_model is not None:
        # Raises an error if the model or the background is invalid.
        pipeline.prepare_sage(groups, training_plan.fold_models[0].evaluation_rows, pretrained_model)
        notes.append("The model was given, so there are no refits.")

    main_analysis = pipeline.add_analysis_tasks(training_plan, evaluation_task)
    interactions_task = (
        pipeline.add_interactions_task(training_plan)
        if pretrained_model is None or isinstance(pretrained_model, TreeModel | SplitTreeModel)
        else None
    )
    patterns_task = pipeline.add_patterns_task(
        training_plan, interactions_task or main_analysis.ranking_tasks["marginal", "unseen"]
    )
    refits = []
    if trainer and interactions_task and options.refits:
        drawn_pairs_task = edge_stability.add_drawn_pairs_task(pipeline, interactions_task)
        # Refit values are only averaged or smoothed over rows, which reduces their sampling error.
        refit_pipeline = replace(pipeline, tolerance_factor=2)
        for refit in plan_refits(trainer, training_plan):
            analysis = refit_pipeline.add_analysis_tasks(
                refit.training_plan, add_evaluation_task(tasks, cohort, refit.training_plan)
            )
            refits.append(
                _RefitTasks(
                    refit,
                    analysis,
                    edge_stability.add_edge_trends_task(pipeline, refit.training_plan, drawn_pairs_task),
                )
            )

    def build_result(get_result: ResultGetter) -> StudyResult:
        train_result = build_train_result(
            options, cohort, input_hashes, training_plan, get_result(evaluation_task), get_result, trainer
        )
        method_results = {key: get_result(task) for key, task in main_analysis.ranking_tasks.items()}
        conditional_training = method_results.get(("conditional", "training"))
        interactions_result = get_result(interactions_task) if interactions_task else None
        row_counts = {
            "background": len(background_table),
            "explained": len(method_results["marginal", "unseen"].values),
        }
        row_count_table = pd.DataFrame(list(row_counts.items()), columns=["step", "rows"])
        return StudyResult(
            training=replace(
                train_result,
                accounting=pd.concat([train_result.accounting, row_count_table], ignore_index=True),
                informational_notes=(*train_result.informational_notes, *notes),
            ),
            marginal=method_results["marginal", "unseen"],
            marginal_training=method_results.get(("marginal", "training")),
            conditional=method_results["conditional", "unseen"],
            conditional_training=conditional_training,
            sage=method_results["sage", "unseen"],
            sage_groups=method_results.get(("sage_groups", "unseen")),
            validity=get_result(main_analysis.validity_tasks["marginal"]),
            validity_groups=get_result(main_analysis.validity_tasks["conditional"]),
            patterns=get_result(patterns_task),
            interactions=interactions_result,
            group_values=rank_stability.compute_group_values(method_results["conditional", "unseen"]),
            group_values_training=conditional_training
            and rank_stability.compute_group_values(conditional_training),
            **_build_stability_tables(main_analysis, refits, get_result),
            refits=_build_refits_table(cohort, refits, get_result),
            stable_arrows=edge_stability.build_edge_stability_table(
                interactions_result, [get_result(refit.edge_trends_task) for refit in refits]
            ),
            options=options,
        )

    task_graph = TaskGraph(tasks, build_result)
    task_graph.thread_safe = pretrained_model is None or pretrained_model.thread_safe
    return task_graph


@dataclass(frozen=True)
class _RefitTasks:
    refit: Refit
    analysis: AnalysisTasks
    edge_trends_task: Task


def _select_background(
    options: StudyOptions, cohort: Cohort, background: pd.DataFrame | None
) -> pd.DataFrame:
    """Return at most `options.background_rows` rows of `background`, or of the cohort if it is None.

    All models and methods use this background, so that their values are comparable.
    """
    max_rows = options.background_rows
    if background is not None:
        return (
            background.sample(max_rows, random_state=np.random.default_rng(cohort.seed))
            if len(background) > max_rows
            else background
        )
    rows = _select_reference_rows(cohort)
    return cohort.table.iloc[np.sort(np.random.default_rng([cohort.seed, 5]).permutation(rows)[:max_rows])]


def _select_reference_rows(cohort: Cohort) -> IntArray:
    """Return the reference rows of `cohort`, used for the background and the dependence model."""
    if cohort.design == "given":
        training_rows = cohort.get_partition_rows(splits.TRAINING)
        if len(training_rows) >= len(cohort.fitting_rows) / 2:
            return training_rows
    return cohort.fitting_rows


def _select_groups(
    options: StudyOptions, cohort: Cohort, model: Model | None, background: pd.DataFrame
) -> tuple[dict[str, list[str]] | None, list[str]]:
    """Return each player's features, which all models use, and a note if the grouping is automatic."""
    groups, features, notes = options.groups, cohort.features, []
    if isinstance(groups, dict):
        resolved_groups = {
            name: resolve_column_names(members, cohort.source_table, f"Group {name!r}")
            for name, members in groups.items()
        }
        feature_groups = {
            name: [column for column in members if column in features]
            for name, members in resolved_groups.items()
        }
        groups = {
            name: members for name, members in feature_groups.items() if members or not resolved_groups[name]
        }
    if not groups and len(features) > MAX_UNGROUPED_FEATURES:
        non_brain_count = len(features) - sum(map(len, brain_groups(features).values()))
        groups = "brain-16" if non_brain_count <= CLUSTER_COUNT else CLUSTER_COUNT
        grouping_description = (
            "brain-16"
            if non_brain_count <= CLUSTER_COUNT
            else f"{CLUSTER_COUNT} clusters of correlated features"
        )
        notes.append(
            f"No groups were given for the {len(features):,} features, so they are {grouping_description}."
        )
    if not groups:
        return None, notes
    clustering_rows = cohort.fitting_rows[:: len(cohort.fitting_rows) // MAX_CLUSTERING_ROWS + 1]
    encoded_rows = model.encode_features(background) if model else cohort.get_encoded_rows(clustering_rows)
    return resolve_players(groups, features, encoded_rows, cohort.categories).get_members(features), notes


def _build_stability_tables(
    main_analysis: AnalysisTasks, refits: Sequence[_RefitTasks], get_result: ResultGetter
) -> dict[str, Any]:
    analyses = {rank_stability.MAIN_MODEL: main_analysis} | {
        refit_tasks.refit.name: refit_tasks.analysis for refit_tasks in refits
    }
    importances = {
        (name, *key): rank_stability.compute_importance(get_result(task))
        for name, analysis in analyses.items()
        for key, task in analysis.ranking_tasks.items()
    }
    evidence = {
        (name, method): get_result(task).table["evidence"]
        for name, analysis in analyses.items()
        for method, task in analysis.validity_tasks.items()
    }
    analysis_by_refit = {refit_tasks.refit.name: refit_tasks.refit.analysis_type for refit_tasks in refits}
    return {
        "rankings": rank_stability.build_rankings_table(importances),
        "agreement": rank_stability.compare_rankings(importances, analysis_by_refit),
        "stable_players": rank_stability.build_player_stability_table(
            importances, evidence, list(analysis_by_refit)
        ),
    }


def _build_refits_table(
    cohort: Cohort, refits: Sequence[_RefitTasks], get_result: ResultGetter
) -> pd.DataFrame:
    """Return one row per refit. A refit with several fold models reports the medians over its folds."""
    records = []
    for refit_tasks in refits:
        fits = [
            get_result(fold_model.fit_task)
            for fold_model in refit_tasks.refit.training_plan.fold_models
            if fold_model.fit_task
        ]
        fit_statistics = [
            (
                len(fit.config.training_rows),
                *(fit.config.parameters[parameter_name] for parameter_name in ("learning_rate", "max_depth")),
                fit.tree_count,
            )
            for fit in fits
        ]
        row_count, learning_rate, max_depth, tree_count = np.quantile(
            fit_statistics, 0.5, axis=0, method="lower"
        )
        evaluation = get_result(refit_tasks.analysis.evaluation_task)
        score = metrics.compute_primary_metric(
            cohort.y[evaluation.rows], evaluation.predictions, cohort.outcome_type
        )
        metric = cohort.outcome_type.primary_metric
        records.append(
            (
                refit_tasks.refit.name,
                refit_tasks.refit.analysis_type,
                int(row_count),
                learning_rate,
                int(max_depth),
                int(tree_count),
                metric,
                score,
            )
        )
    columns = ["model", "analysis", "rows", "learning_rate", "max_depth", "trees", "metric", "value"]
    return pd.DataFrame(records, columns=columns)
