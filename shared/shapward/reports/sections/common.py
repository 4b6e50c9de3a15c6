"""Builders shared by all reports: the summary page, tables, and the row count and methods sections."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import pandas as pd

from shapward.errors import OptionError
from shapward.reports import privacy
from shapward.reports.document import Block, BulletList, MetricGrid, MetricTile, Section, Table, Text
from shapward.reports.formatting import ReportLabels, format_list, format_p_value_statement, format_score
from shapward.reports.options import ReportOptions

MAX_TABLE_ROWS = 300
MAX_NAMED_PLAYERS = 3

NOT_ASSESSED_TEXT = Text(
    "Not assessed here: this analysis did not compare the model's predictions with outcomes in people that "
    "it had not seen. An explanation of a poor model says little about patients."
)
MODEL_ONLY_WARNING = (
    "Everything here describes the model. Whether the same holds for the observed outcome was not tested."
)
CAUSALITY_WARNING = (
    "A feature can matter to a prediction without being a cause. Nothing here shows cause and effect."
)
INSUFFICIENT_ROWS_TEXT = Text(
    "Fewer than five people were explained, so their values are not shown. They are in the result's own "
    "files, and a waterfall can be requested for one row."
)
ROW_ORIGIN_DESCRIPTIONS = {
    "held-out": "people that the model did not see in training",
    "out-of-fold": "people who were each predicted by a model that did not see them (cross-validation)",
    "training": "people that the model was trained on",
}


def build_heading(text: str) -> Text:
    return Text(text, "heading")


def build_summary_section(
    performance_blocks: Sequence[Block], finding_blocks: Sequence[Block], warning_notes: Iterable[str]
) -> Section:
    """Build the summary section. Alerts in `performance_blocks` are moved to its start."""
    alerts = [block for block in performance_blocks if isinstance(block, Text) and block.style == "alert"]
    blocks = [
        *alerts,
        build_heading("How good is the model?"),
        *(block for block in performance_blocks if block not in alerts),
        *([build_heading("What was found?"), *finding_blocks] if finding_blocks else []),
        build_heading("Cautions"),
        BulletList(
            list(dict.fromkeys(_replace_identifiers(note) for note in [*warning_notes, CAUSALITY_WARNING]))
        ),
    ]
    return Section("Summary", blocks)


def _replace_identifiers(note: str) -> str:
    """Replace the API identifiers in `note` with the labels that the report uses."""
    for identifier, replacement in (
        ("p_linear and p_smooth", "the linear and smooth p-values"),
        ("`evidence`", "The verdict"),
        ("the player's", "the feature's"),
        ("each player", "each feature"),
        ("`associated`", "“associated”"),
    ):
        note = note.replace(identifier, replacement)
    return note.replace("the linear", "The linear", 1) if note.startswith("the linear") else note


def build_chance_level_alert(outcome_label: str) -> Text:
    return Text(
        f"The model predicts {outcome_label} no better than chance in people that it did not see. What "
        "follows describes the model, and should not be taken to say anything about patients.",
        "alert",
    )


def build_performance_blocks(
    performance: Mapping[str, Any] | None, outcome_label: str, row_origin: str | None
) -> list[Block]:
    """Build the blocks for `performance`, which is estimated from the contributions without the model."""
    if performance is None:
        return [NOT_ASSESSED_TEXT]
    metric_tiles = (
        [MetricTile(format_score(performance["auc"]), "AUC", "0.5 is chance, 1 is perfect")]
        if "auc" in performance
        else []
    )
    metric_tiles += [
        MetricTile(
            format_score(performance["correlation"]),
            "Correlation with the outcome",
            "0 is chance, 1 is perfect",
        ),
        MetricTile(f"{performance['rows']:,}", "People", "unseen by the model"),
    ]
    is_better_than_chance = performance["better_than_chance"]
    conclusion_text = Text(
        f"The model predicts {outcome_label} {'better' if is_better_than_chance else 'no better'} than "
        f"chance ({format_p_value_statement('p', performance['p'])}) in "
        f"{ROW_ORIGIN_DESCRIPTIONS[row_origin or 'held-out']}."
    )
    return [
        MetricGrid(metric_tiles),
        conclusion_text,
        *([] if is_better_than_chance else [build_chance_level_alert(outcome_label)]),
    ]


def remove_chance_level_note(notes: Iterable[str]) -> list[str]:
    """Return `notes` without the chance-level note, which the summary section shows as an alert."""
    return [note for note in notes if "no better than chance" not in note]


def format_truncated_list(names: Sequence[str], max_count: int) -> str:
    """Join the first `max_count` of `names` and count the remainder, as in `a, b and 5 more`."""
    return format_list([*names[:max_count], *[f"{len(names) - max_count} more"] * (len(names) > max_count)])


def format_top_players(player_names: Iterable[Any], labels: ReportLabels) -> str:
    return format_list(
        [labels.get_label(player_name) for player_name in list(player_names)[:MAX_NAMED_PLAYERS]]
    )


def build_table(
    caption: str, columns: Mapping[str, Iterable[str]], text_column_count: int = 1
) -> list[Block]:
    """Return a list with one table block, or an empty list if `columns` has no rows.

    The keys of `columns` are the headers. They must not contain user-supplied text; `|` is a line break.
    """
    rows = list(zip(*columns.values(), strict=True))
    if len(rows) > MAX_TABLE_ROWS:
        caption += f" These are the first {MAX_TABLE_ROWS} of {len(rows):,} rows. The CSV files hold all."
    return [Table(caption, list(columns), rows[:MAX_TABLE_ROWS], text_column_count)] if rows else []


def get_player_type(groups: Mapping[str, Sequence[str]]) -> str:
    """Return "feature" if every player in `groups` is an ungrouped feature, otherwise "group"."""
    return (
        "feature"
        if all(list(member_features) == [player_name] for player_name, member_features in groups.items())
        else "group"
    )


def build_row_count_section(row_counts: Iterable[tuple[str, int]], *extra_blocks: Block) -> Section:
    count_table = pd.DataFrame(list(row_counts), columns=["step", "rows"])
    columns = {"Step": count_table["step"], "Rows": map(privacy.format_count, count_table["rows"])}
    return Section("Rows and columns", [*build_table("What became of the rows.", columns), *extra_blocks])


def build_group_table(groups: Mapping[str, Sequence[str]], labels: ReportLabels) -> list[Block]:
    named_groups = {
        group_name: member_features
        for group_name, member_features in groups.items()
        if list(member_features) != [group_name]
    }
    columns = {
        "Group": map(labels.get_label, named_groups),
        "Features": (
            ", ".join(map(labels.get_label, member_features)) for member_features in named_groups.values()
        ),
    }
    return build_table("The features in each group.", columns, 2)


def build_methods_section(*sentences: str, options: ReportOptions) -> Section:
    """Build the methods section. A newline element in `sentences` starts a new paragraph."""
    software_sentence = f"The analysis was made with Shapward {version('shapward')}."
    privacy_note = privacy.PRIVACY_STATEMENT
    if options.row is not None:
        privacy_note = "On request, this report shows one person's data. Handle it as a patient record."
    paragraphs = " ".join(filter(None, [*sentences, software_sentence])).split(" \n ")
    return Section("Methods", [*map(Text, paragraphs), Text(privacy_note, "small")])


def reject_row_option(options: ReportOptions, result_kind: str) -> None:
    if options.row is not None:
        raise OptionError(
            f"`row` is not supported: a {result_kind} result does not store all contributions of a row, so "
            "it has no waterfall. Use a result of shapley, interactions, lime, validity or study."
        )
