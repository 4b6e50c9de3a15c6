"""The models and tables of the benchmark tasks. Trained models are cached in `.cache`."""

import hashlib
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import xgboost

from shapward import brain_groups, simulate_cohort

CACHE_DIRECTORY = Path(__file__).parent / ".cache"

PAPER_PARAMETERS = {
    "max_depth": 5,
    "eta": 0.02,
    "alpha": 0.1,
    "lambda": 0.1,
    "subsample": 0.8,
    "colsample_bynode": 0.8,
}


@dataclass(frozen=True)
class Workload:
    model_path: Path  # in XGBoost's JSON format
    booster: xgboost.Booster  # the loaded model, with nthread=1
    train: pd.DataFrame  # the tables contain only feature columns
    background: pd.DataFrame
    test: pd.DataFrame
    explained_rows: pd.DataFrame  # the first test rows
    outcome: pd.Series  # of the test rows
    groups: dict[str, list[str]]


@cache
def build_paper_workload() -> Workload:
    """Build the brain-Shapley paper's age model, with its dimensions, on the simulated cohort."""
    cohort = simulate_cohort(39_625, seed=0)
    groups = brain_groups(cohort.columns)
    features = cohort.drop(columns=["participant_id", "age", "sex", "icv", "intelligence"])
    # The validation rows of the 80:10:10 split are unused, because there is no early stopping.
    train, test = features[:31_700], features[-3_963:]
    path = train_cached_model("paper", PAPER_PARAMETERS, 3_000, train, cohort["age"][train.index])
    return Workload(
        model_path=path,
        booster=xgboost.Booster({"nthread": 1}, model_file=path),
        train=train,
        background=train[:1_000],
        test=test,
        explained_rows=test[:250],
        outcome=cohort["age"][test.index],
        groups=groups,
    )


def train_cached_model(
    name: str, parameters: dict[str, Any], tree_count: int, rows: pd.DataFrame, outcome: pd.Series
) -> Path:
    """Return the path of an XGBoost model, cached by a hash of `parameters`, `tree_count` and the data."""
    input_hash = hashlib.sha256(repr((parameters, tree_count, list(rows))).encode())
    input_hash.update(rows.to_numpy("float32").tobytes() + outcome.to_numpy("float32").tobytes())
    path = CACHE_DIRECTORY / f"{name}-{input_hash.hexdigest()[:8]}.json"
    if not path.exists():
        print(f"Training and caching the {name} model.", file=sys.stderr)
        booster = xgboost.train(parameters, xgboost.QuantileDMatrix(rows, outcome), tree_count)
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        temporary_path = path.with_suffix(".partial")
        temporary_path.write_bytes(booster.save_raw("json"))
        temporary_path.replace(path)
    return path
