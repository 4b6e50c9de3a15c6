"""Report blocks for per-row contributions: ranking, beeswarm plot and dependence plots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import pandas as pd

from shapward.reports import privacy
from shapward.reports.document import Block, Figure, Text
from shapward.reports.figures import effects, importance
from shapward.reports.figures.layout import FigureLayout
from shapward.reports.formatting import ReportLabels, format_interval, format_number
from shapward.reports.sections.common import build_table
from shapward.statistics.features import Feature, read_feature
from shapward.statistics.ranking import ALL_ROWS_LABEL

MAX_PLOTTED_PLAYERS = 20
MAX_DEPENDENCE_PLOTS = 6
MAX_PLAYERS_PER_SUBGROUP = 10

EXPLANATION_TEXT = Text(
    "A feature's contribution is how far it moves one person's prediction up or down from the average "
    "prediction. A person's contributions add up to that whole difference."
)


@dataclass(frozen=True)
class Contributions:
    values: pd.DataFrame
    """The contributions, of shape (n_rows, n_players)."""
    features: pd.DataFrame
    """One column, named after the player, for each player that has a feature value."""
    labels: ReportLabels
    category_labels: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @classmethod
    def from_values(
        cls,
        values: pd.DataFrame,
        features: pd.DataFrame,
        groups: Mapping[str, Sequence[str]],
        labels: ReportLabels,
    ) -> "Contributions":
        """Create an instance from `values`. With several outputs, players are named `output: player`."""
        ungrouped_features = features[
            [
                player_name
                for player_name, member_features in groups.items()
                if list(member_features) == [player_name]
            ]
        ]
        if values.columns.nlevels == 1:
            return cls(values, ungrouped_features, labels)
        output_player_pairs = [
            (output, player) for output, player in values.columns if player in ungrouped_features
        ]
        features_per_output = ungrouped_features[[player for _, player in output_player_pairs]].set_axis(
            list(map(": ".join, output_player_pairs)), axis=1
        )
        return cls(values.set_axis(values.columns.map(": ".join), axis=1), features_per_output, labels)

    @property
    def ranked_players(self) -> list[str]:
        return list(self.values.abs().mean().sort_values(ascending=False, kind="stable").index)

    def get_feature(self, player_name: str) -> Feature | None:
        if player_name not in self.features:
            return None
        return read_feature(self.features, player_name, self.category_labels.get(player_name))

    def build_beeswarm_figure(self, figure_name: str, caption_prefix: str = "") -> Figure:
        def draw_figure(layout: FigureLayout) -> None:
            players = self.ranked_players[:MAX_PLOTTED_PLAYERS]
            player_labels, features = (
                list(map(self.labels.get_label, players)),
                list(map(self.get_feature, players)),
            )
            axis_label = self.labels.append_value_units("Contribution to the prediction")
            importance.draw_beeswarm(
                layout, player_labels, self.values[players].to_numpy(float), features, axis_label
            )

        caption = (
            f"{caption_prefix} Each dot is a person: to the right the prediction is raised, to the left "
            "lowered."
        )
        return Figure(
            figure_name,
            caption.lstrip() + format_truncation_note(self.values.shape[1]) + self.sampling_note,
            draw_figure,
        )

    def build_dependence_figures(self) -> list[Block]:
        players = [player_name for player_name in self.ranked_players if player_name in self.features][
            :MAX_DEPENDENCE_PLOTS
        ]

        def draw_figure(layout: FigureLayout) -> None:
            for panel, player_name in zip(layout.add_grid(len(players), 2), players, strict=True):
                if feature := self.get_feature(player_name):
                    effects.draw_scatter(
                        panel, feature, self.values[player_name].to_numpy(float), self.labels
                    )
                    panel.y_label, panel.height = self.labels.append_value_units("Contribution"), 95

        caption = "The leading features' contributions against their values, where those are recorded."
        return [Figure("dependence", caption + self.sampling_note, draw_figure)] if players else []

    @property
    def sampling_note(self) -> str:
        is_subsampled = len(self.values) > privacy.MAX_SCATTER_POINTS
        return (
            f" A random {privacy.MAX_SCATTER_POINTS:,} of the {len(self.values):,} people are drawn."
            * is_subsampled
        )


def format_truncation_note(player_count: int) -> str:
    return f" The first {MAX_PLOTTED_PLAYERS} of {player_count:,} are shown." * (
        player_count > MAX_PLOTTED_PLAYERS
    )


def select_overall_ranking(ranking: pd.DataFrame) -> pd.DataFrame:
    return ranking[ranking["subgroup"] == ALL_ROWS_LABEL]


def build_ranking_figure(ranking: pd.DataFrame, labels: ReportLabels) -> Figure:
    overall_ranking = select_overall_ranking(ranking)
    top_rows = overall_ranking.head(MAX_PLOTTED_PLAYERS).rename(
        columns={"mean_abs": "value", "lower": "low", "upper": "high"}
    )
    top_rows = top_rows.assign(name=top_rows["player"].map(labels.get_label))
    caption = "The average size of each contribution, up or down, with its 95% interval."
    draw_figure = partial(
        importance.draw_bar_chart,
        table=top_rows,
        axis_label=labels.append_value_units("Mean size of the contribution"),
    )
    return Figure("ranking", caption + format_truncation_note(len(overall_ranking)), draw_figure)


def build_ranking_tables(
    ranking: pd.DataFrame, subgroup_column: str | None, player_type: str, labels: ReportLabels
) -> list[Block]:
    def format_columns(ranking_rows: pd.DataFrame) -> dict:
        return {
            player_type.capitalize(): map(labels.get_label, ranking_rows["player"]),
            "Mean size": map(format_number, ranking_rows["mean_abs"]),
            "95% interval": map(format_interval, ranking_rows["lower"], ranking_rows["upper"]),
            "Rank": map(str, ranking_rows["rank"]),
            "Plausible|ranks": map(
                partial(format_interval, formatter=str),
                ranking_rows["rank_lower"],
                ranking_rows["rank_upper"],
            ),
        }

    blocks = build_table(
        f"{player_type.capitalize()}s by the size of their contribution, in {labels.value_units}.",
        format_columns(select_overall_ranking(ranking)),
    )
    subgroup_ranking = ranking[
        (ranking["subgroup"] != ALL_ROWS_LABEL) & (ranking["rows"] >= privacy.MIN_CATEGORY_ROWS)
    ]
    players_per_subgroup = max(
        min(MAX_PLAYERS_PER_SUBGROUP, 300 // max(subgroup_ranking["subgroup"].nunique(), 1)), 1
    )
    subgroup_ranking = subgroup_ranking.groupby("subgroup", sort=False).head(players_per_subgroup)
    subgroup_columns = {
        "Subgroup": subgroup_ranking["subgroup"],
        **format_columns(subgroup_ranking),
        "People": map(privacy.format_count, subgroup_ranking["rows"]),
    }
    return blocks + build_table(
        f"The leading {player_type}s within each level of {subgroup_column} that has five people or more.",
        subgroup_columns,
        2,
    )
