"""Tests of association between each player's contribution and the observed outcome."""

from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.methods.model_inputs import TableLike
from shapward.methods.validity.options import ValidityOptions
from shapward.methods.validity.result import ValidityResult
from shapward.methods.value_inputs.loading import load_explained_values
from shapward.methods.value_inputs.outcome_test_shards import ValidatedValues, get_outcome_name
from shapward.options.signatures import OptionValues, expand_options
from shapward.statistics.linear_algebra import has_variation, normalize_vector, orthonormalize_columns
from shapward.statistics.regression import compute_q_values
from shapward.statistics.smoothed_effects import SPLINE_DF
from shapward.statistics.splines import build_natural_spline_basis

_OPTIMISM_NOTES = {
    "training": "On training rows, p_linear and p_smooth are small even for pure noise.",
    "out-of-fold": "On pooled out-of-fold rows, p_linear and p_smooth are often too small, as each row's "
    "outcome trained the other folds' models.",
}


@expand_options(ValidityOptions)
def validity(
    data: TableLike | None,
    values: Any,
    outcome: str | pd.Series | np.ndarray,
    rows: str | None = None,
    *,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> ValidityResult:
    """Test whether each player's contribution φ is associated with the observed outcome y.

    The model

        y = β₀ + f(φ) + ε

    is fitted with a linear and with a smooth f.

    Parameters
    ----------
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The rows that the values explain. None selects the rows stored in an earlier result.
    values : result, DataFrame, array, path or shap.Explanation
        A result of `shapley` or `interactions`, or values of shape (n_rows, n_players).
    outcome : str, or Series or array of shape (n_rows,)
        The name of the outcome column in `data`, or the outcome of each row.
    rows : {"held-out", "out-of-fold", "training"}
        The relation of the explained rows to the training rows of the model. Required with an `outcome`.

    Returns
    -------
    ValidityResult
        `table` has a row for each player. `contributions` has shape (n_rows, n_players).

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> values = data * [3, 0.1]
    >>> outcome = values["a"] + np.random.default_rng(1).normal(size=100)
    >>> shapward.validity(data, values, outcome, rows="held-out").contributions.shape
    (100, 2)
    """
    parsed_options = ValidityOptions.parse({**options, "outcome": get_outcome_name(outcome), "rows": rows})
    return run_computation(prepare_computation(parsed_options, data, values, outcome), threads, progress)


def prepare_computation(
    options: ValidityOptions, data: TableLike | None, values: Any, outcome: Any = None
) -> "ValidityComputation":
    return ValidityComputation(
        options, ValidatedValues(options, load_explained_values(options, data, values, outcome), {})
    )


class ValidityComputation(Computation[ValidityResult]):
    def __init__(self, options: ValidityOptions, validated_values: ValidatedValues) -> None:
        assert validated_values.outcome
        self._validated_values, self._outcome_test, self._known_row_indices = (
            validated_values,
            validated_values.outcome_test,
            validated_values.outcome.observed_indices,
        )
        self._outcome_values = validated_values.outcome.values[self._known_row_indices]
        self._options = options.model_copy(update={"rows": validated_values.outcome_test.row_origin})

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        return Stage([] if finished_shards else self._validated_values.plan_shards())

    def run_shard(self, shard: Shard) -> ShardOutput:
        player_indices = range(*shard)
        raw_test_results = [
            self._test_raw_contribution(self._validated_values.values[self._known_row_indices, player_index])
            for player_index in player_indices
        ]
        return {
            **self._outcome_test.compute_univariate_tests(player_indices),
            "paper": np.array(raw_test_results),
        }

    def merge_shards(self, finished_shards: FinishedShards) -> ValidityResult:
        validated_values = self._validated_values
        r_raw, p_linear, p_smooth = np.concatenate(
            [shard_output["paper"] for _, shard_output in finished_shards]
        ).T
        evidence_table = self._outcome_test.grade_evidence(
            [shard_output for _, shard_output in finished_shards], self._options.fdr
        )
        raw_test_columns = {
            "p_linear": p_linear,
            "q_linear": compute_q_values(p_linear),
            "p_smooth": p_smooth,
            "q_smooth": compute_q_values(p_smooth),
        }
        effect_size_columns = {
            "r_raw": r_raw,
            "mean_abs": np.abs(validated_values.values).mean(axis=0),
            "rows": len(self._outcome_values),
        }
        table = pd.DataFrame(raw_test_columns).join(evidence_table).assign(**effect_size_columns)
        notes = [
            *validated_values.build_notes(evidence_table),
            "p_linear and p_smooth are two-sided tests of the raw contribution, through which a noise "
            "feature can inherit the signal of others. `evidence` rests on the player's own effect instead.",
        ]
        if self._options.rows in _OPTIMISM_NOTES:
            notes.append(_OPTIMISM_NOTES[self._options.rows])
        return ValidityResult(
            table=table.set_axis(pd.Index(validated_values.player_names, name="player")),
            contributions=validated_values.explained_values.values,
            outcome=validated_values.get_observed_outcome(),
            performance=validated_values.performance,
            groups=validated_values.explained_values.groups,
            options=self._options,
            notes=tuple(notes),
        )

    def _test_raw_contribution(self, contribution: FloatArray) -> tuple[float, float, float]:
        """Return the correlation of `contribution` with the outcome, and two two-sided p-values.

        The p-values are those of a linear fit and of a spline fit.
        """
        y, family = self._outcome_values, self._outcome_test.family
        if not has_variation(contribution) or np.ptp(y) == 0:
            return np.nan, np.nan, np.nan
        linear_basis = normalize_vector(contribution)
        # Round so that float32 rounding errors do not count as distinct values or become spline knots.
        spline_basis = orthonormalize_columns(
            build_natural_spline_basis(np.round(linear_basis * len(linear_basis) ** 0.5, 5), SPLINE_DF)
        )
        p_linear, p_smooth = (
            family.compute_p_value(y, basis) for basis in (linear_basis[:, None], spline_basis)
        )
        return float(linear_basis @ normalize_vector(y)), p_linear, p_smooth
