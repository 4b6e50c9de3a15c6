"""LIME: a local linear approximation of the model at each row."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shapward.array_types import BoolArray, FloatArray, IntArray
from shapward.errors import LimitError, TableError, format_names
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.games.evaluators import PredictionFunction, choose_evaluator
from shapward.games.prediction_game import find_categorical_features, find_used_features
from shapward.methods.lime.estimator import LocalFits, PerturbationSample, PilotRegression, fit_local_models
from shapward.methods.lime.neighbourhoods import (
    BackgroundDistribution,
    SamplingDistribution,
    SharedSamplingDistribution,
    build_neighbourhood,
)
from shapward.methods.lime.options import LimeOptions
from shapward.methods.lime.result import LimeResult
from shapward.methods.model_inputs import ModelInputs, TableLike, build_model_inputs
from shapward.methods.shapley.result import flatten_columns
from shapward.models.value_units import get_value_units
from shapward.options.signatures import OptionValues, expand_options
from shapward.statistics.ranking import get_subgroup_column, rank_players

SHARED_SAMPLING, PER_ROW_SAMPLING = 0, 1
"""Sampling modes: all rows reweight one shared sample, or each row draws a separate sample."""
DRAWS_PER_STEP = {SHARED_SAMPLING: 8192, PER_ROW_SAMPLING: 2048}
MAX_FEATURES = 2_000
LOW_R2_THRESHOLD = 0.5


@expand_options(LimeOptions)
def lime(
    model: Any,
    data: TableLike,
    *,
    background: TableLike | None = None,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> LimeResult:
    """Fit a local linear model to the predictions of `model` near each row of `data`.

    The linear model g minimises

        E[π(z) (f(z) − g(z))²],

    where each feature of z is drawn independently from the background, and the weight π decreases with
    the distance from the row.

    Parameters
    ----------
    model : model, path or callable
        The model to explain: any source that `load_model` accepts.
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The rows to explain.
    background : DataFrame, array or path of shape (n_background_rows, n_columns)
        The reference population. Default: `data`.

    Returns
    -------
    LimeResult
        The coefficients `effects` and the contributions `values` have shape (n_rows, n_features), with
        one block of columns per output. `fits` has the R² of each local model.

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> model = shapward.load_model(lambda rows: 3 * rows["a"] + rows["b"], features=["a", "b"])
    >>> shapward.lime(model, data.head(1), background=data).effects.round(1).to_numpy().tolist()
    [[3.0, 1.0]]
    """
    return run_computation(
        prepare_computation(LimeOptions.parse(options), model, data, background), threads, progress
    )


def prepare_computation(
    options: LimeOptions, model: Any, data: TableLike, background: TableLike | None = None
) -> "LimeComputation":
    model_inputs = build_model_inputs(model, data, background, id_column=options.id_column)
    feature_count = len(model_inputs.model.features)
    if feature_count > MAX_FEATURES:
        raise LimitError(
            f"LIME supports at most {MAX_FEATURES:,} features, but `model` has {feature_count:,}."
        )
    if len(model_inputs.background) < 2:
        raise TableError(
            "LIME requires a `background` of at least 2 rows to estimate feature variances, "
            f"got {len(model_inputs.background)}."
        )
    kernel_width = options.kernel_width or 0.75 * feature_count**0.5
    return LimeComputation(
        options.model_copy(update={"kernel_width": kernel_width}), model_inputs, kernel_width
    )


class LimeComputation(Computation[LimeResult]):
    """Computes LIME in one stage.

    A shard is (sampling_mode, start, stop), a range of that mode's rows. It samples until convergence.
    """

    def __init__(self, options: LimeOptions, model_inputs: ModelInputs, kernel_width: float) -> None:
        self.options, self.model_inputs, self.kernel_width = options, model_inputs, kernel_width
        self.prediction_function = PredictionFunction(
            model_inputs.model,
            model_inputs.select_outputs(options.output_index),
            options.output == "response",
        )
        self.evaluator = choose_evaluator(
            self.prediction_function, find_categorical_features(model_inputs.model)
        )
        self.subgroups = get_subgroup_column(model_inputs.data, options.by)
        self.thread_safe = model_inputs.model.thread_safe
        # Cache only the predictions: draws are large and cheap to regenerate from the seed.
        self._shared_predictions: dict[int, FloatArray] = {}

    @cached_property
    def background_distribution(self) -> BackgroundDistribution:
        model = self.model_inputs.model
        # The codes of a boolean feature equal its values, so its effect is that of True for every row.
        boolean_mask = np.array(
            [model.categories.get(feature) == (False, True) for feature in model.features]
        )
        categorical_mask = find_categorical_features(model) & ~boolean_mask
        return BackgroundDistribution(
            self.model_inputs.background, self.model_inputs.rows, categorical_mask, self.kernel_width
        )

    @cached_property
    def shared_distribution(self) -> SharedSamplingDistribution:
        return SharedSamplingDistribution.from_background(self.background_distribution)

    @cached_property
    def rows_by_sampling_mode(self) -> dict[int, IntArray]:
        shared_mask = self.shared_distribution.has_sufficient_overlap(self.model_inputs.rows)
        return {SHARED_SAMPLING: np.flatnonzero(shared_mask), PER_ROW_SAMPLING: np.flatnonzero(~shared_mask)}

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        if finished_shards:
            return Stage([])
        moment_count = (
            len(self.background_distribution.continuous_indices)
            + len(self.shared_distribution.indicators.feature_indices)
        ) * (2 + len(self.prediction_function.output_indices))
        shard_sizes = {SHARED_SAMPLING: max(1, min(512, 140_000 // moment_count)), PER_ROW_SAMPLING: 8}
        return Stage(
            [
                (sampling_mode, start, start + shard_sizes[sampling_mode])
                for sampling_mode, row_indices in self.rows_by_sampling_mode.items()
                for start in range(0, len(row_indices), shard_sizes[sampling_mode])
            ]
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        sampling_mode, start, stop = shard
        row_indices = self.rows_by_sampling_mode[sampling_mode][start:stop]
        rows = self.model_inputs.rows[row_indices]
        if sampling_mode == SHARED_SAMPLING:
            fits = [self._fit_rows(SHARED_SAMPLING, 0, self.shared_distribution, rows)]
        else:
            fits = [
                self._fit_rows(
                    PER_ROW_SAMPLING,
                    row_index,
                    build_neighbourhood(self.background_distribution, row),
                    row[None],
                )
                for row_index, row in zip(row_indices, rows, strict=True)
            ]
        shard_output = dict(zip(LocalFits._fields, map(np.concatenate, zip(*fits, strict=True)), strict=True))
        return shard_output | {"numbers": row_indices, "prediction": self.prediction_function(rows)}

    def merge_shards(self, finished_shards: FinishedShards) -> LimeResult:
        sort_order = np.argsort(
            np.concatenate([shard_output["numbers"] for _, shard_output in finished_shards])
        )

        def concatenate_outputs(array_name: str) -> FloatArray:
            return np.concatenate([shard_output[array_name] for _, shard_output in finished_shards])[
                sort_order
            ]

        options, features, to_labelled_frame = (
            self.options,
            self.model_inputs.model.features,
            self.model_inputs.build_value_table,
        )
        # The coefficients of features that the model does not use are sampling noise. Set them to zero.
        used_mask = find_used_features(self.model_inputs.model)
        effect_scales, contribution_scales = (
            (scale * used_mask)[..., None]
            for scale in self.background_distribution.compute_scales(self.model_inputs.rows)
        )
        coefficients, errors = concatenate_outputs("coefficients"), concatenate_outputs("errors")
        contributions = coefficients * contribution_scales
        values = to_labelled_frame(contributions, features)
        value_errors = to_labelled_frame(errors * np.abs(contribution_scales), features)
        fit_statistics = {
            array_name: concatenate_outputs(array_name)
            for array_name in ("r2", "prediction", "local_prediction")
        }
        fit_statistics["intercept"] = fit_statistics["local_prediction"] - contributions.sum(axis=1)
        fit_statistics["draws"] = np.broadcast_to(
            concatenate_outputs("draws")[:, None], fit_statistics["r2"].shape
        )
        precision = float(np.linalg.norm(value_errors) / (np.linalg.norm(values) or 1))
        return LimeResult(
            values=values,
            errors=value_errors,
            effects=to_labelled_frame(coefficients * effect_scales, features),
            effect_errors=to_labelled_frame(errors * np.abs(effect_scales), features),
            fits=to_labelled_frame(np.stack(list(fit_statistics.values()), axis=1), list(fit_statistics)),
            features=self.model_inputs.build_feature_table(),
            ranking=rank_players(
                flatten_columns(values), flatten_columns(value_errors), by=self.subgroups, seed=options.seed
            ),
            converged=precision <= options.tolerance,
            precision=precision,
            value_units=get_value_units(self.model_inputs.model, options.output),
            options=options,
            notes=(*self.model_inputs.notes, *self._list_notes(precision, fit_statistics["r2"], used_mask)),
        )

    def _list_notes(self, precision: float, r2: FloatArray, used_mask: BoolArray) -> Iterator[str]:
        if precision > self.options.tolerance:
            yield (
                f"Sampling stopped at max_draws with an error of {precision:.1%}, above the tolerance of "
                f"{self.options.tolerance:.1%}."
            )
        if low_r2_count := (r2 < LOW_R2_THRESHOLD).any(axis=1).sum():
            yield (
                f"For {low_r2_count:,} of {len(r2):,} rows the local fit has an R² below {LOW_R2_THRESHOLD}: "
                "a line describes the model poorly there. Try a smaller kernel_width, or Shapley values."
            )
        features, discrete_distributions = (
            self.model_inputs.model.features,
            self.background_distribution.discrete_distributions,
        )
        if constant_features := [
            features[j]
            for j in discrete_distributions
            if used_mask[j] and len(discrete_distributions[j].values) == 1
        ]:
            yield (
                f"The background has one value at most of {format_names(constant_features)}. Rows with it "
                "show no effect."
            )

    def _fit_rows(
        self, sampling_mode: int, row_index: int, distribution: SamplingDistribution, rows: FloatArray
    ) -> LocalFits:
        prediction_cache = self._shared_predictions if sampling_mode == SHARED_SAMPLING else {}

        def draw_sample(step_index: int) -> PerturbationSample:
            # Step 0 is the pilot sample, which requires several draws per column of the design matrix.
            draw_count = max(
                DRAWS_PER_STEP[sampling_mode],
                0 if step_index else 4 * distribution.build_design_matrix(rows[:1]).shape[1],
            )
            draws, z_scores = distribution.draw_rows(
                draw_count, np.random.default_rng([self.options.seed, sampling_mode, row_index, step_index])
            )
            if step_index not in prediction_cache:
                prediction_cache[step_index] = self.evaluator.predict_rows(draws)
            return PerturbationSample(draws, z_scores, prediction_cache[step_index])

        max_steps = self.options.max_draws // DRAWS_PER_STEP[sampling_mode]
        return fit_local_models(
            PilotRegression(distribution, draw_sample(0)),
            rows,
            draw_sample,
            tolerance=self.options.tolerance,
            max_steps=max_steps,
        )
