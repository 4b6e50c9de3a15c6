import numpy as np
import pandas as pd
import pytest
from scipy import stats

from shapward import OptionError
from shapward.statistics.ranking import rank_players

# Two well-separated large scales, four nearly equal scales, and two small scales.
SCALES = np.array([3, 2, 1.03, 1.02, 1.01, 1, 0.5, 0.1])


def estimate_coverage(draw_values, true_means, run_count):
    """Return each player's coverage of the true mean and of the true rank, of shape (2, n_players)."""
    true_ranks = stats.rankdata(-true_means)
    coverage_flags = []
    for seed in range(run_count):
        values, errors = draw_values(np.random.default_rng(seed))
        ranking = rank_players(pd.DataFrame(values), errors, seed=seed).sort_values("player")
        coverage_flags.append(
            [
                (ranking.lower <= true_means) & (true_means <= ranking.upper),
                (ranking.rank_lower <= true_ranks) & (true_ranks <= ranking.rank_upper),
            ]
        )
    return np.mean(coverage_flags, axis=0)


@pytest.mark.parametrize(("row_count", "run_count"), [(30, 300), (250, 200), (3000, 80)])
def test_interval_coverage_is_nominal_for_skewed_values(row_count, run_count):
    mean_coverage, rank_coverage = estimate_coverage(
        lambda rng: (rng.laplace(size=(row_count, 8)) * SCALES, None), SCALES, run_count
    )
    assert 0.92 < mean_coverage.mean() < 0.975
    assert rank_coverage.min() > 0.92


@pytest.mark.parametrize("noise_row_count", [1, 400], ids=["shared draws", "independent draws"])
def test_monte_carlo_errors_restore_interval_coverage(noise_row_count):
    true_means = np.array([1.0, 0.95, 0.5, 0.0])

    def draw_values(rng):
        values = true_means * rng.uniform(0.5, 1.5, (400, 4)) + 0.1 * rng.normal(size=(noise_row_count, 4))
        return values, pd.DataFrame(np.full((400, 4), 0.1))

    mean_coverage, rank_coverage = estimate_coverage(draw_values, true_means, 150)
    assert mean_coverage.min() > 0.9
    assert rank_coverage.min() > 0.92
    assert estimate_coverage(lambda rng: (draw_values(rng)[0], None), true_means, 20)[0].min() < 0.5


def test_large_differences_have_single_rank_intervals():
    values = pd.DataFrame(np.random.default_rng(0).normal(size=(500, 3)) * [1, 4, 2], columns=list("abc"))
    ranking = rank_players(values, values * 0)
    assert list(ranking.player) == ["b", "c", "a"]
    assert list(ranking["rank"]) == list(ranking.rank_lower) == list(ranking.rank_upper) == [1, 2, 3]
    assert list(ranking.mean_abs) == pytest.approx(list(values.abs().mean()[ranking.player]))
    assert list(ranking.upper - ranking.lower) == pytest.approx(
        list(3.92 * values.abs().sem()[ranking.player]), rel=0.12
    )


def test_unused_players_tie_at_zero():
    values = pd.DataFrame({"a": np.arange(20.0), "b": 0.0, "c": 0.0})
    ranking = rank_players(values, None)[["lower", "upper", "rank", "rank_lower", "rank_upper"]]
    assert ranking[1:].to_numpy().tolist() == [[0, 0, 2, 2, 3]] * 2


def test_ranks_subgroups_including_small_missing_category():
    by = pd.Series([2.0] * 30 + [1.0] * 30 + [np.nan] * 2, index=range(100, 162))
    values = pd.DataFrame({"a": np.where(by == 1, 5.0, 1.0), "b": np.linspace(-3, -2, 62)})
    ranking = rank_players(values, None, by=by)
    top_players = ranking[ranking["rank"] == 1]
    assert top_players[["subgroup", "player", "rows"]].to_numpy().tolist() == [
        ["(all)", "a", 62],
        ["1", "a", 30],
        ["2", "b", 30],
        ["(missing)", "b", 2],
    ]
    missing_subgroup = ranking[ranking.subgroup == "(missing)"]
    assert missing_subgroup.lower.isna().all()
    assert (list(missing_subgroup.rank_lower), list(missing_subgroup.rank_upper)) == ([1, 1], [2, 2])


def test_rejects_continuous_subgroup_column():
    with pytest.raises(OptionError, match="300 categories"):
        rank_players(pd.DataFrame({"a": np.ones(300)}), None, by=pd.Series(range(300)))
