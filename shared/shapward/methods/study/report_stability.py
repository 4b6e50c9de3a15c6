"""The report section on stability across refits and on agreement between methods."""

from functools import partial

import pandas as pd

from shapward.methods.study.result import StudyResult
from shapward.reports.document import Block, Figure, Section, Text
from shapward.reports.figures import model_performance as performance_figures
from shapward.reports.formatting import ReportLabels, format_interval, format_number, format_score
from shapward.reports.sections import common
from shapward.reports.sections.contributions import MAX_PLOTTED_PLAYERS, format_truncation_note

METHOD_LABELS = {
    "marginal": "Marginal Shapley values",
    "conditional": "Conditional Shapley values",
    "sage": "SAGE",
    "sage_groups": "SAGE by group",
}
_COMPARISON_LABELS = {
    "robustness": "Refits on separate parts of the data",
    "sensitivity": "Refits with other settings",
    "methods": "Between methods",
    "rows": "Training against unseen rows",
}
_EXPLANATION = Text(
    "A ranking that changes when the model is fitted again is not to be relied on. Agreement is a weighted "
    "Kendall's τ, which counts the leading ranks most: 1 is the same order, and 0 is unrelated."
)


def build_section(result: StudyResult, labels: ReportLabels) -> Section:
    agreement = result.agreement
    blocks: list[Block] = [_EXPLANATION]
    for comparison in ("robustness", "sensitivity"):
        comparison_table = agreement[agreement["comparison"] == comparison]
        tables_by_method = {
            METHOD_LABELS[str(method)]: table[table["rows"] == table["rows"].iloc[0]]
            for method, table in comparison_table.groupby("method", sort=False)
        }
        if tables_by_method:
            caption = (
                f"{_COMPARISON_LABELS[comparison]}: the agreement (τ) between each two models' rankings."
            )
            blocks.append(
                Figure(
                    f"agreement-{comparison}",
                    caption,
                    partial(performance_figures.draw_agreement_matrices, tables=tables_by_method),
                )
            )
    blocks += _build_agreement_table(agreement)
    if len(result.refits):
        blocks += [*_build_rank_blocks(result, labels), *_build_refits_table(result.refits)]
    return Section("Stability", blocks)


def build_summary_blocks(result: StudyResult, labels: ReportLabels) -> list[Block]:
    """Return the stability sentence of the summary page, or [] without refits or for a model at chance."""
    if result.refits.empty or result.at_chance:
        return []
    players = result.stable_players
    marginal_players = players[players["method"] == "marginal"].sort_values("rank")
    stable_labels = [
        labels.get_label(name) for name in marginal_players["player"][marginal_players["always_associated"]]
    ]
    sentence_prefix = f"When the model was fitted again in {len(result.refits)} other ways,"
    subject = (
        common.format_truncated_list(stable_labels, common.MAX_NAMED_PLAYERS)
        if stable_labels
        else "no feature"
    )
    return [Text(f"{sentence_prefix} {subject} stayed associated with the outcome every time.")]


def _build_agreement_table(agreement: pd.DataFrame) -> list[Block]:
    method_pair_labels = (
        agreement["first"].replace(METHOD_LABELS) + " and " + agreement["second"].replace(METHOD_LABELS)
    )
    labeled_agreement = agreement.assign(
        what=method_pair_labels.where(
            agreement["comparison"] == "methods", agreement["method"].replace(METHOD_LABELS)
        )
    )
    tau_ranges = (
        labeled_agreement.groupby(["comparison", "what", "rows"], sort=False, dropna=False)["tau"]
        .agg(["min", "max"])
        .reset_index()
    )
    columns = {
        "Comparison": tau_ranges["comparison"].map(_COMPARISON_LABELS),
        "Ranking": tau_ranges["what"],
        "Rows": tau_ranges["rows"].fillna("–"),
        "τ": (
            format_score(min_tau) if min_tau == max_tau else format_interval(min_tau, max_tau, format_score)
            for min_tau, max_tau in zip(tau_ranges["min"], tau_ranges["max"], strict=True)
        ),
    }
    return common.build_table("Agreement between rankings, from the least to the greatest.", columns, 2)


def _build_rank_blocks(result: StudyResult, labels: ReportLabels) -> list[Block]:
    blocks: list[Block] = []
    for method in ("marginal", "conditional"):
        players = result.stable_players[result.stable_players["method"] == method].sort_values("rank")
        top_players = players.head(MAX_PLOTTED_PLAYERS).assign(
            name=lambda table: table["player"].map(labels.get_label)
        )
        caption = f"Ranks by {method} Shapley values across the refits.{format_truncation_note(len(players))}"
        columns = {
            "Name": top_players["name"],
            "Rank": map(str, top_players["rank"]),
            "Ranks in|the refits": map(
                partial(format_interval, formatter="{:.0f}".format),
                top_players["best_rank"],
                top_players["worst_rank"],
            ),
            "Associated|in refits": map(
                "{:.0f} of {:.0f}".format, top_players["associated_in"], top_players["refits"]
            ),
        }
        blocks += [
            Figure(
                f"ranks-{method}", caption, partial(performance_figures.draw_rank_ranges, table=top_players)
            ),
            *common.build_table(caption, columns),
        ]
    return blocks


def _build_refits_table(refits: pd.DataFrame) -> list[Block]:
    columns = {
        "Refit": refits["model"],
        "Training rows": map("{:,}".format, refits["rows"]),
        "Learning rate": map("{:g}".format, refits["learning_rate"]),
        "Depth": map("{:g}".format, refits["max_depth"]),
        "Trees": map("{:,.0f}".format, refits["trees"]),
        "AUC" if refits["metric"].iloc[0] == "auc" else "R²": map(format_number, refits["value"]),
    }
    return common.build_table("The refitted models, and their accuracy on unseen rows.", columns)


def describe_method(result: StudyResult) -> str:
    refits_sentence = (
        "The model was refitted on four disjoint parts of the training rows, with half and double the "
        "learning rate, and with the depth one less and one more. "
    ) * bool(len(result.refits))
    return (
        f"{refits_sentence}Rankings were compared by Kendall's τ with hyperbolic weights "
        "(scipy.stats.weightedtau)."
    )
