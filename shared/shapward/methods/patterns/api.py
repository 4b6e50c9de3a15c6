"""Pattern analysis of Shapley values (CLE-SH), with an evidence grade for each finding."""

import json
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from shapward.array_types import FloatArray
from shapward.errors import OptionError, format_names
from shapward.execution.computation import Computation, FinishedShards, Shard, ShardOutput, Stage
from shapward.execution.runner import ProgressCallback, run_computation
from shapward.methods.model_inputs import TableLike
from shapward.methods.patterns import findings
from shapward.methods.patterns.contrasts import describe_effect, describe_interaction
from shapward.methods.patterns.feature_analysis import AnalysisRecord, FeatureAnalysis, get_strata
from shapward.methods.patterns.feature_selection import rank_features
from shapward.methods.patterns.interaction_partners import PartnerSearch
from shapward.methods.patterns.options import PatternsOptions
from shapward.methods.patterns.result import PatternsResult
from shapward.methods.patterns.text_generation import SentenceBuilder
from shapward.methods.value_inputs.loading import load_explained_values
from shapward.methods.value_inputs.outcome_test_shards import ValidatedValues, get_outcome_name
from shapward.options.signatures import OptionValues, expand_options
from shapward.statistics.features import Feature
from shapward.statistics.interaction_graph.graph import ROUNDING_TOLERANCE
from shapward.statistics.outcome_test import MAX_TESTED_PAIRS

FEATURE_SHARD, PAIR_SHARD, OUTCOME_TEST_SHARD = range(3)
"""A shard is (FEATURE_SHARD, player), (PAIR_SHARD, player, partner) or (OUTCOME_TEST_SHARD, start, stop)."""


@expand_options(PatternsOptions)
def patterns(
    data: TableLike | None,
    values: Any,
    outcome: str | pd.Series | np.ndarray | None = None,
    rows: str | None = None,
    *,
    threads: int | None = None,
    progress: ProgressCallback | None = None,
    options: OptionValues,
) -> PatternsResult:
    """Select the important features, and describe their effects and interactions in sentences.

    Parameters
    ----------
    data : DataFrame, array or path of shape (n_rows, n_columns)
        The rows that the values explain. None selects the rows stored in an earlier result.
    values : result, DataFrame, array, path or shap.Explanation
        A result of `shapley` or `interactions`, or values of shape (n_rows, n_players) or
        (n_rows, n_players, n_players).
    outcome : str, or Series or array of shape (n_rows,)
        The name of the outcome column in `data`, or the outcome of each row.
        An evidence grade above `model` requires an outcome and rows that the model was not trained on.
    rows : {"held-out", "out-of-fold", "training"}
        The relation of the explained rows to the training rows of the model. Required with an `outcome`.

    Returns
    -------
    PatternsResult
        `findings` has a row for each effect and interaction, and `ranking` a row for each player.

    Examples
    --------
    >>> import numpy as np, pandas as pd, shapward
    >>> data = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["a", "b"])
    >>> values = data * [3, 0.1]
    >>> len(shapward.patterns(data, values, manual_num=1).ranking)
    2
    """
    parsed_options = PatternsOptions.parse({**options, "outcome": get_outcome_name(outcome), "rows": rows})
    return run_computation(prepare_computation(parsed_options, data, values, outcome), threads, progress)


def prepare_computation(
    options: PatternsOptions, data: TableLike | None, values: Any, outcome: Any = None
) -> "PatternsComputation":
    explained_values = load_explained_values(options, data, values, outcome)
    valid_names = {*explained_values.values, *explained_values.features}
    for option_name in ("labels", "units", "level_labels"):
        if unknown_names := [name for name in getattr(options, option_name) if name not in valid_names]:
            raise OptionError(
                f"{option_name} contains the unknown names {format_names(unknown_names)}. "
                f"Use names of features: {format_names(explained_values.features)}."
            )
    return PatternsComputation(options, ValidatedValues(options, explained_values, options.level_labels))


class PatternsComputation(Computation[PatternsResult]):
    def __init__(self, options: PatternsOptions, validated_values: ValidatedValues) -> None:
        self._options, self._validated_values = (
            options.model_copy(update={"rows": validated_values.outcome_test.row_origin}),
            validated_values,
        )
        self._interaction_values = validated_values.explained_values.interactions
        self._sentence_builder = SentenceBuilder(options, validated_values.outcome_test.outcome_type)
        self._features: dict[int, Feature] = {
            player: replace(player_features[0], name=validated_values.player_names[player])
            for player, player_features in enumerate(validated_values.player_features)
            if len(player_features) == 1
        }

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        if finished_shards:
            return Stage([])
        selected_players = [int(player) for player in self._ranking.index[self._ranking["selected"]]]
        shards: list[Shard] = [
            (FEATURE_SHARD, player) for player in selected_players if player in self._features
        ]
        if self._interaction_values:
            planned_pairs = [{player, self._find_partner(player)} for _, player in shards]
            shards += [
                (PAIR_SHARD, *pair) for pair in self._strongest_pairs if set(pair) not in planned_pairs
            ]
        return Stage(
            shards
            + [(OUTCOME_TEST_SHARD, *player_range) for player_range in self._validated_values.plan_shards()]
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        shard_type, player = shard[:2]
        if shard_type == OUTCOME_TEST_SHARD:
            return self._validated_values.outcome_test.compute_univariate_tests(range(*shard[1:]))
        analysis = FeatureAnalysis(
            self._features[player], self._validated_values.values[:, player], self._options
        )
        if shard_type == FEATURE_SHARD:
            outcome_test = self._validated_values.outcome_test
            observed_outcome = (
                None
                if outcome_test.outcome is None or outcome_test.skip_reason
                else outcome_test.outcome.values
            )
            analysis.tables["effects"] = [
                {"player": player, **describe_effect(analysis, self._sentence_builder, observed_outcome)}
            ]
        else:
            analysis.tables.clear()
        if (partner := self._find_partner(player) if shard_type == FEATURE_SHARD else shard[2]) is not None:
            analysis.tables["interactions"] = [self._analyze_interaction(analysis, player, partner)]
        records_json = json.dumps(analysis.tables, default=lambda numpy_scalar: numpy_scalar.item())
        return {"records": np.frombuffer(records_json.encode(), np.uint8)}

    def merge_shards(self, finished_shards: FinishedShards) -> PatternsResult:
        validated_values, options = self._validated_values, self._options
        records = [
            json.loads(arrays["records"].tobytes())
            for shard, arrays in finished_shards
            if shard[0] != OUTCOME_TEST_SHARD
        ]
        ranking = self._ranking.copy()
        ranking.insert(0, "feature", np.array(validated_values.player_names)[ranking.index])
        ranking.insert(1, "type", [self._get_feature_type(player) for player in ranking.index])
        effects = findings.build_effect_table(ranking, records, options)
        interactions = findings.build_interaction_table(
            records, options, can_report_interactions=not validated_values.explained_values.is_conditional
        )

        pairs = (
            self._strongest_pairs
            if self._interaction_values
            else findings.select_strongest_pairs(interactions)
        )
        pair_values = (
            {pair: self._get_pair_values(*pair) for pair in pairs} if self._interaction_values else None
        )
        outcome_test_outputs = [arrays for shard, arrays in finished_shards if shard[0] == OUTCOME_TEST_SHARD]
        evidence_table = validated_values.outcome_test.grade_evidence(
            outcome_test_outputs, options.fdr, pairs, pair_values
        )
        notes = validated_values.build_notes(evidence_table)
        if validated_values.explained_values.is_conditional:
            notes.append("Conditional values depend on correlated features even in an additive model, so no "
                         "interaction is claimed from them.")  # fmt: skip

        partners = interactions.drop_duplicates("player").set_index("player")["partner"]
        reported_players = list(
            dict.fromkeys([*effects["player"], *interactions["player"], *interactions["other"]])
        )
        feature_columns = [
            name
            for player in reported_players
            for name in validated_values.explained_values.groups[validated_values.player_names[player]]
        ]
        return PatternsResult(
            findings=findings.build_finding_table(
                effects,
                interactions,
                evidence_table,
                pairs,
                self._sentence_builder,
                validated_values.outcome_test.skip_reason,
            ),
            ranking=ranking.assign(partner=partners.astype("string")).reset_index(drop=True),
            interactions=interactions[list(findings.INTERACTION_COLUMNS)],
            **findings.build_cle_sh_tables(records),
            contributions=validated_values.explained_values.values.iloc[:, reported_players],
            features=validated_values.explained_values.features[feature_columns],
            performance=validated_values.performance,
            options=options,
            notes=tuple(notes),
        )

    @cached_property
    def _ranking(self) -> pd.DataFrame:
        return rank_features(self._validated_values.values, self._options)

    @cached_property
    def _partner_search(self) -> PartnerSearch:
        return PartnerSearch(self._features, len(self._validated_values.values))

    @cached_property
    def _interaction_strengths(self) -> FloatArray:
        """The mean |interaction| of ungrouped features, with zeros for the diagonal and rounding errors."""
        assert self._interaction_values
        strengths = np.array(self._interaction_values.compute_strengths(), float)
        single_feature_mask = np.isin(np.arange(len(strengths)), list(self._features))
        interaction_mask = (strengths > ROUNDING_TOLERANCE * np.trace(strengths)) & np.outer(
            single_feature_mask, single_feature_mask
        )
        np.fill_diagonal(interaction_mask, False)
        return strengths * interaction_mask

    @cached_property
    def _strongest_pairs(self) -> list[tuple[int, int]]:
        """The pairs with the largest mean |interaction|, each with its higher-ranked feature first."""
        ranked_players = self._ranking.index.to_numpy()
        upper_triangle = np.triu(self._interaction_strengths[np.ix_(ranked_players, ranked_players)])
        pair_indices = np.unravel_index(
            np.argsort(-upper_triangle, axis=None, kind="stable")[:MAX_TESTED_PAIRS], upper_triangle.shape
        )
        return [
            (int(ranked_players[i]), int(ranked_players[j]))
            for i, j in zip(*pair_indices, strict=True)
            if upper_triangle[i, j] > 0
        ]

    def _get_feature_type(self, player: int) -> str:
        return (
            self._features[player].infer_type(self._options.cont_bound)
            if player in self._features
            else "group"
        )

    def _find_partner(self, player: int) -> int | None:
        if self._get_feature_type(player) == "constant" or not self._validated_values.values[:, player].any():
            return None
        if self._interaction_values:
            return (
                int(self._interaction_strengths[player].argmax())
                if self._interaction_strengths[player].any()
                else None
            )
        return self._partner_search.find_partner(
            player, self._features[player], self._validated_values.values[:, player]
        )

    def _get_pair_values(self, player: int, partner: int) -> FloatArray:
        assert self._interaction_values
        return np.asarray(self._interaction_values.get_pair_values(player, partner), float)

    def _analyze_interaction(self, analysis: FeatureAnalysis, player: int, partner: int) -> AnalysisRecord:
        partner_feature = self._features[partner]
        analysis.analyze_strata(partner_feature.name, get_strata(partner_feature, self._options.cont_bound))
        contribution = (
            self._get_pair_values(player, partner) if self._interaction_values else analysis.contribution
        )
        record = describe_interaction(analysis, partner_feature, contribution, self._sentence_builder)
        # Bonferroni correction, because the partner was selected from all other features.
        record["p"] = min(record["p"] * (len(self._features) - 1), 1.0)
        return record | {
            "player": player,
            "other": partner,
            "feature": analysis.feature.name,
            "partner": partner_feature.name,
        }
