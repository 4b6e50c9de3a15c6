"""Input validation and the sharded outcome test, shared by `patterns` and `validity`."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import IntArray
from shapward.execution.computation import Shard
from shapward.methods.value_inputs.loading import ExplainedValues
from shapward.methods.value_inputs.options import ValuesOptions
from shapward.outcomes.base import Outcome
from shapward.outcomes.parsing import read_outcome
from shapward.statistics.features import read_feature
from shapward.statistics.outcome_test import OutcomeTest

MAX_ELEMENTS_PER_SHARD = 400_000


class ValidatedValues:
    """Shapley values with their parsed and validated features and outcome."""

    def __init__(
        self,
        options: ValuesOptions,
        explained_values: ExplainedValues,
        category_labels: dict[str, dict[str, str]],
    ) -> None:
        self.explained_values = explained_values
        self.player_names = [str(column_name) for column_name in explained_values.values]
        self.values = np.asfortranarray(explained_values.values.to_numpy(float))
        self.player_features = [
            [
                read_feature(explained_values.features, column_name, category_labels.get(column_name))
                for column_name in member_features
            ]
            for member_features in explained_values.groups.values()
        ]
        self.outcome = None
        if explained_values.outcome is not None:
            self.outcome = read_outcome(explained_values.outcome, positive=options.positive)
        row_origin, training_mask = options.rows, explained_values.training_mask
        if explained_values.is_pooled and row_origin == "held-out":
            row_origin = "out-of-fold"
        self._training_row_count = (
            0 if training_mask is None or row_origin == "training" else int(training_mask.sum())
        )
        if self.outcome and training_mask is not None and self._training_row_count:
            # The training split recorded in the model overrides `options.rows`.
            if training_mask[self.outcome.observed_indices].all():
                row_origin = "training"
            else:
                self.outcome = replace(
                    self.outcome, values=np.where(training_mask, np.nan, self.outcome.values)
                )
        test_outcome = self.outcome and _select_one_row_per_subject(
            self.outcome, explained_values.subject_codes
        )
        self.outcome_test = OutcomeTest(
            self.values, self.player_features, test_outcome, row_origin, explained_values.is_conditional
        )

    def plan_shards(self) -> list[Shard]:
        """Return the shards as (start, stop) ranges of player indices."""
        players_per_shard = max(MAX_ELEMENTS_PER_SHARD // len(self.values), 1)
        return [
            (start, min(start + players_per_shard, len(self.player_names)))
            for start in range(0, len(self.player_names), players_per_shard)
        ]

    @cached_property
    def performance(self) -> dict[str, Any] | None:
        return self.outcome_test.compute_performance()

    def get_observed_outcome(self) -> pd.Series | None:
        """Return the tested outcome (numeric, or 1 for the positive class), or None without an outcome."""
        if self.outcome is None:
            return None
        return pd.Series(self.outcome.values, self.explained_values.values.index, name=self.outcome.name)

    def build_notes(self, evidence_table: pd.DataFrame) -> list[str]:
        """Return the warning notes for the result, in descending order of severity."""
        notes = []
        if self.outcome and self.performance and not self.performance["better_than_chance"]:
            notes.append(
                f"The model predicts {self.outcome.name} no better than chance in rows that it did not see."
            )
            if self.performance["p"] > 0.999 and (
                note := self.outcome_test.outcome_type.inverted_prediction_note
            ):
                notes.append(note)
        notes += [*self.explained_values.notes, *(self.outcome.notes if self.outcome else ())]
        if self.outcome and self._training_row_count and self.outcome_test.row_origin != "training":
            notes.append(
                f"{self._training_row_count:,} rows trained the model, and are left out of the outcome tests."
            )
        if self.outcome and (
            repeated_row_count := len(self.outcome.observed_indices) - len(self.outcome_test.observed_indices)
        ):
            notes.append(
                f"{repeated_row_count:,} rows repeat a patient. `evidence` rests on one row of each patient."
            )
        if self.outcome_test.skip_reason:
            notes.append(f"Everything describes the model only, since {self.outcome_test.skip_reason}.")
        elif self.explained_values.is_conditional:
            notes.append("Conditional values credit proxies by design, so they earn at most `associated`.")
        elif not self.outcome_test.can_adjust(
            evidence_table["p_outcome"].to_numpy()[: len(self.player_names)]
        ):
            notes.append("With fewer than two rows for each player, nothing is adjusted for the others.")
        return notes


def _select_one_row_per_subject(outcome: Outcome, subject_codes: IntArray | None) -> Outcome:
    """Return `outcome` with NaN in all but one random row per subject.

    Repeated rows of a subject are not independent, and would inflate the false positive rate of the tests.
    """
    if subject_codes is None:
        return outcome
    shuffled_indices = np.random.default_rng(0).permutation(outcome.observed_indices)
    selected_indices = shuffled_indices[np.unique(subject_codes[shuffled_indices], return_index=True)[1]]
    values = np.full(len(subject_codes), np.nan)
    values[selected_indices] = outcome.values[selected_indices]
    return replace(outcome, values=values)


def get_outcome_name(outcome: Any) -> str | None:
    """Return the name to store in the options for `outcome`: a column name, Series, DataFrame or array."""
    if outcome is None or isinstance(outcome, str):
        return outcome
    column_name = outcome.columns[0] if isinstance(outcome, pd.DataFrame) else getattr(outcome, "name", None)
    return "outcome" if column_name is None else str(column_name)
