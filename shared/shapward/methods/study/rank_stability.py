"""Agreement between rankings, and stability of each player's rank and evidence across the refits."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from shapward.methods.sage.result import SageResult
from shapward.methods.shapley.result import ShapleyResult

MAIN_MODEL = "main"
MAX_TOP_RANK = 10

Importances = Mapping[tuple[str, str, str], pd.Series]
"""The importance of each player, keyed by (model name, method, row set)."""


def compute_importance(result: ShapleyResult | SageResult) -> pd.Series:
    return result.values if isinstance(result, SageResult) else result.values.abs().mean()


def compute_weighted_tau(first_importance: pd.Series, second_importance: pd.Series) -> float:
    """Return Kendall's τ with SciPy's hyperbolic weights, or NaN if either importance is constant."""
    if min(first_importance.nunique(), second_importance.nunique()) < 2:
        return np.nan
    return float(
        stats.weightedtau(
            first_importance.to_numpy(), second_importance[first_importance.index].to_numpy()
        ).statistic
    )


def build_rankings_table(importances: Importances) -> pd.DataFrame:
    tables = {
        key: pd.DataFrame({"importance": importance, "rank": _compute_ranks(importance)})
        for key, importance in importances.items()
    }
    sorted_tables = {key: table.sort_values("rank", kind="stable") for key, table in tables.items()}
    return pd.concat(sorted_tables, names=["model", "method", "rows", "player"]).reset_index()


def compare_rankings(importances: Importances, analysis_by_refit: Mapping[str, str]) -> pd.DataFrame:
    """Return τ for each pair of rankings. `analysis_by_refit` has the values robustness or sensitivity."""
    records = [
        (*labels, compute_weighted_tau(importances[first_key], importances[second_key]))
        for labels, first_key, second_key in _generate_comparisons(importances, analysis_by_refit)
    ]
    return pd.DataFrame(records, columns=["comparison", "method", "rows", "first", "second", "tau"])


def build_player_stability_table(
    importances: Importances, evidence: Mapping[tuple[str, str], pd.Series], refit_names: Sequence[str]
) -> pd.DataFrame:
    """Return each player's rank range and number of associations across the refits in `refit_names`.

    `evidence` is keyed by (model name, method) and has no entries for SAGE.
    """
    tables = []
    for method in [
        method
        for model_name, method, row_set in importances
        if (model_name, row_set) == (MAIN_MODEL, "unseen")
    ]:
        importance_table = pd.DataFrame(
            {
                model_name: importances[model_name, method, "unseen"]
                for model_name in (MAIN_MODEL, *refit_names)
            }
        )
        ranks = importance_table.apply(_compute_ranks)
        max_top_rank = min(MAX_TOP_RANK, math.ceil(len(importance_table) / 3))
        table = pd.DataFrame(
            {"rank": ranks[MAIN_MODEL], "best_rank": ranks.min(axis=1), "worst_rank": ranks.max(axis=1)}
        )
        table["always_top"] = (
            (table["worst_rank"] <= max_top_rank) & (importance_table > 0).all(axis=1) & bool(refit_names)
        )
        table["evidence"] = pd.Series(evidence.get((MAIN_MODEL, method)), importance_table.index, "string")
        table["associated_in"] = pd.Series(None, importance_table.index, "Int64")
        if (MAIN_MODEL, method) in evidence:
            table["associated_in"] = sum(
                evidence[model_name, method] != "model" for model_name in refit_names
            )
        table["refits"] = len(refit_names)
        always_associated_mask = (
            (table["evidence"] != "model") & (table["associated_in"] == len(refit_names)) & bool(refit_names)
        )
        table["always_associated"] = always_associated_mask.fillna(False).astype(bool)
        table = table.astype({"associated_in": "Int64"}).sort_values("rank", kind="stable")
        tables.append(table.reset_index(names="player").assign(method=method))
    stability_table = pd.concat(tables, ignore_index=True)
    return stability_table[["method", *stability_table.columns[:-1]]]


def compute_group_values(result: ShapleyResult) -> pd.DataFrame:
    """Return the paper's proxy for each group's value: the mean quartile (1 to 4) of its features.

    Quartiles are computed over the explained rows of `result`. Missing values and categorical features with
    more than two categories are ignored.
    """
    ordinal_values = result.features.apply(_to_ordinal)
    quartiles = np.ceil(4 * (ordinal_values.rank() - 0.5) / ordinal_values.count())
    return pd.DataFrame(
        {name: quartiles[members].mean(axis=1).to_numpy() for name, members in result.groups.items()},
        result.values.index,
    )


def _to_ordinal(column: pd.Series) -> pd.Series:
    if column.dtype != "category":
        return column
    return column.cat.codes.where(column.notna() & (len(column.cat.categories) <= 2)).astype(float)


def _compute_ranks(values: pd.Series) -> pd.Series:
    return values.rank(ascending=False, method="min").astype(int)


_RankingKey = tuple[str, str, str]


def _generate_comparisons(
    importances: Importances, analysis_by_refit: Mapping[str, str]
) -> Iterator[tuple[tuple[str, ...], _RankingKey, _RankingKey]]:
    ranking_types = [
        (method, row_set) for model_name, method, row_set in importances if model_name == MAIN_MODEL
    ]
    for analysis, reference_models in (("robustness", []), ("sensitivity", [MAIN_MODEL])):
        model_names = [
            *reference_models,
            *(model_name for model_name, type_key in analysis_by_refit.items() if type_key == analysis),
        ]
        for method, row_set in ranking_types:
            keys = [
                (model_name, method, row_set)
                for model_name in model_names
                if (model_name, method, row_set) in importances
            ]
            for first_key, second_key in itertools.combinations(keys, 2):
                yield (analysis, method, row_set, first_key[0], second_key[0]), first_key, second_key
    for first_key, second_key in itertools.combinations(
        [(MAIN_MODEL, *type_key) for type_key in ranking_types], 2
    ):
        if first_key[1] == second_key[1]:
            yield ("rows", first_key[1], "both", first_key[2], second_key[2]), first_key, second_key
        elif first_key[2] == second_key[2] == "unseen" and set(importances[first_key].index) == set(
            importances[second_key].index
        ):
            yield (
                ("methods", f"{first_key[1]} and {second_key[1]}", "unseen", first_key[1], second_key[1]),
                first_key,
                second_key,
            )
