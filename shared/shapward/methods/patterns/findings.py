"""Assembly of the per-feature records into result tables, with multiple-testing correction."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from shapward.methods.patterns.feature_analysis import TABLE_COLUMNS, AnalysisRecord
from shapward.methods.patterns.options import PatternsOptions
from shapward.methods.patterns.text_generation import SentenceBuilder
from shapward.statistics.outcome_test import MAX_TESTED_PAIRS, NOT_TESTED
from shapward.statistics.regression import compute_q_values

ShardRecords = Sequence[Mapping[str, list[AnalysisRecord]]]

_CONTRAST_COLUMNS = ("subject", "baseline", "threshold", "size", "low", "high", "rows", "p")
_EFFECT_COLUMNS = ("player", "pattern", "shape", *_CONTRAST_COLUMNS, "missing", "missing_size")
_OBSERVED_MEAN_COLUMNS = ("observed_subject", "observed_baseline")
_PAIR_COLUMNS = ("feature", "partner", "case", "region", *_CONTRAST_COLUMNS)
_OUTCOME_TEST_COLUMNS = ("outcome_test", "reason", "p_outcome", "q_outcome", "p_adjusted", "q_adjusted")

INTERACTION_COLUMNS = (*_PAIR_COLUMNS, "q", "in_model")
FINDING_COLUMNS = (
    *("kind", "feature", "partner", "evidence", "sentence", "type", "pattern", "direction", "region"),
    *(
        *_CONTRAST_COLUMNS,
        "q",
        "missing",
        *_OBSERVED_MEAN_COLUMNS,
        *_OUTCOME_TEST_COLUMNS,
        "r",
        "r_low",
        "r_high",
    ),
)

_COLUMNS_BY_DTYPE = {
    "string": "feature partner stratum category first second test family pattern shape subject baseline "
    "region kind evidence sentence type direction outcome_test reason",
    "bool": "chosen reject material",
    "int64": "player other case",
    "Int64": "rows missing",
}
_DTYPE_BY_COLUMN = {
    column: dtype for dtype, columns in _COLUMNS_BY_DTYPE.items() for column in columns.split()
}


def build_cle_sh_tables(records: ShardRecords) -> dict[str, pd.DataFrame]:
    """Build the CLE-SH tables. In each, the univariate and the stratified tests get separate q-values."""
    tables = {name: _concatenate_records(records, name, columns) for name, columns in TABLE_COLUMNS.items()}
    for name, table in tables.items():
        if name != "tukey":  # Tukey's p-values are already corrected for multiple comparisons.
            table["q"] = table["p"].groupby(table["partner"].isna()).transform(compute_q_values)
    return tables


def build_effect_table(
    ranking: pd.DataFrame, records: ShardRecords, options: PatternsOptions
) -> pd.DataFrame:
    """Return a row per selected player. `pattern` is "none" unless q < `options.p_univariate`."""
    selected_players = ranking.loc[ranking["selected"], ["feature", "type", "mean_abs"]].reset_index(
        names="player"
    )
    effects = selected_players.merge(
        _concatenate_records(records, "effects", (*_EFFECT_COLUMNS, *_OBSERVED_MEAN_COLUMNS)),
        how="left",
        on="player",
    )
    effects["q"] = compute_q_values(effects["p"])
    nonsignificant_mask = ~(effects["q"] < options.p_univariate)
    effects.loc[nonsignificant_mask, "pattern"] = "none"
    effects.loc[
        nonsignificant_mask,
        ["subject", "baseline", "threshold", "size", "low", "high", *_OBSERVED_MEAN_COLUMNS],
    ] = np.nan
    return effects


def build_interaction_table(
    records: ShardRecords, options: PatternsOptions, can_report_interactions: bool
) -> pd.DataFrame:
    table = _concatenate_records(records, "interactions", ("player", "other", *_PAIR_COLUMNS, "material"))
    table["q"] = compute_q_values(table["p"])
    return table.assign(
        in_model=(table["q"] < options.p_interaction) & table["material"] & can_report_interactions
    )


def select_strongest_pairs(interactions: pd.DataFrame) -> list[tuple[int, int]]:
    """Return up to `MAX_TESTED_PAIRS` distinct significant pairs, by descending absolute effect size."""
    significant_interactions = interactions[interactions["in_model"]].sort_values(
        "size", key=abs, ascending=False, kind="stable"
    )
    pairs = (
        tuple(sorted(pair))
        for pair in zip(significant_interactions["player"], significant_interactions["other"], strict=True)
    )
    return list(dict.fromkeys(pairs))[:MAX_TESTED_PAIRS]


def build_finding_table(
    effects: pd.DataFrame,
    interactions: pd.DataFrame,
    evidence_table: pd.DataFrame,
    pairs: Sequence[tuple[int, int]],
    sentence_builder: SentenceBuilder,
    skip_reason: str | None,
) -> pd.DataFrame:
    """Return a row per effect, then per interaction that is significant in the model or the outcome test.

    `evidence_table` has a row for each player, then for each of `pairs`.
    """
    evidence_records = evidence_table.to_dict("records")
    evidence_by_pair = dict(
        zip(map(frozenset, pairs), evidence_records[len(evidence_records) - len(pairs) :], strict=True)
    )
    untested_record = {
        "evidence": "model",
        "outcome_test": NOT_TESTED,
        "reason": skip_reason or f"it is not among the {MAX_TESTED_PAIRS} strongest pairs",
    }
    rows = []
    for effect in effects.to_dict("records"):
        finding = effect | evidence_records[effect["player"]] | {"kind": "effect"}
        rows.append(finding | {"sentence": sentence_builder.describe_effect(finding)})
    for pair in interactions.to_dict("records"):
        finding = pair | evidence_by_pair.get(frozenset((pair["player"], pair["other"])), untested_record)
        if finding["in_model"] or finding["evidence"] != "model":
            rows.append(
                finding | {"kind": "interaction", "sentence": sentence_builder.describe_interaction(finding)}
            )
    table = _build_typed_table(rows, FINDING_COLUMNS)
    return table.assign(direction=np.sign(table["size"]).map({1: "higher", -1: "lower"}).astype("string"))


def _concatenate_records(records: ShardRecords, table_name: str, columns: Sequence[str]) -> pd.DataFrame:
    return _build_typed_table(
        [row for shard_tables in records for row in shard_tables.get(table_name, ())], columns
    )


def _build_typed_table(rows: Sequence[AnalysisRecord], columns: Sequence[str]) -> pd.DataFrame:
    """Build a table of `rows` with exactly `columns`, whose dtypes do not depend on the values."""
    return pd.DataFrame(
        {
            column: pd.Series([row.get(column) for row in rows], dtype=_DTYPE_BY_COLUMN.get(column, float))
            for column in columns
        }
    )
