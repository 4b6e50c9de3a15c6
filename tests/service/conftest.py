from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import xgboost

import shapward
from tests.support.servers import PostgresServer, RedisServer, S3Server
from tests.support.service import Service

STACKS = ["sqlite", "servers"]
MULTI_SHARD_OPTIONS = {"outcome": "stay", "tolerance": 1e-9, "max_rounds": 5000}
"""Options for a SAGE job on `sample_inputs` that runs long enough for a test to inject a fault."""


@pytest.fixture(scope="session")
def postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with S3Server() as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def stack_factory(request):
    """Return a function that maps a name in `STACKS` to the URL settings of a new, empty stack."""

    def create_stack_urls(stack):
        fixture_names = {"database_url": "postgres", "broker_url": "redis", "store_url": "s3"}
        required_fixtures = fixture_names if stack == "servers" else {}
        return {
            setting_name: request.getfixturevalue(fixture_name).create_url()
            for setting_name, fixture_name in required_fixtures.items()
        }

    return create_stack_urls


@pytest.fixture(scope="session")
def embedded_service(tmp_path_factory):
    """Run the service on the default SQLite stack with two workers."""
    with Service(tmp_path_factory.mktemp("embedded"), "serve", "--workers", "2", max_upload_mb=20) as service:
        yield service


@pytest.fixture(scope="session")
def distributed_service(tmp_path_factory, postgres, s3):
    """Run a gateway and two workers that share only the Redis, PostgreSQL and S3 URLs."""
    with RedisServer() as redis:  # A dedicated server, so that a test can stop it.
        urls = {
            "database_url": postgres.create_url(),
            "broker_url": redis.create_url(),
            "store_url": s3.create_url(),
        }
        with (
            Service(tmp_path_factory.mktemp("gateway"), "gateway", **urls) as service,
            Service(tmp_path_factory.mktemp("workers"), "worker", workers=2, **urls) as workers,
        ):
            service.redis, service.postgres, service.workers = redis, postgres, workers
            yield service


@pytest.fixture(params=STACKS)
def service(request):
    return request.getfixturevalue("embedded_service" if request.param == "sqlite" else "distributed_service")


@pytest.fixture(scope="session")
def sample_inputs(tmp_path_factory):
    """Return a table of correlated features and an XGBoost model fitted to it, in memory and as files."""
    rng = np.random.default_rng(0)
    features = ["age", "weight", "pulse", "glucose", "sodium", "urea"]
    table = pd.DataFrame((rng.normal(size=(300, 6)) + rng.normal(size=(300, 1))).round(3), columns=features)
    table["stay"] = (2 * table.age + table.weight * table.pulse + rng.normal(size=300)).round(3)
    table.insert(0, "patient_id", [f"P{row_index:03}" for row_index in range(300)])
    model = xgboost.XGBRegressor(n_estimators=30, max_depth=3, n_jobs=1).fit(table[features], table.stay)
    directory = tmp_path_factory.mktemp("clinic")
    model.save_model(directory / "model.json")
    table.to_csv(directory / "clinic.csv", index=False)
    return SimpleNamespace(
        features=features,
        table=table,
        model=model,
        model_file=directory / "model.json",
        csv=directory / "clinic.csv",
    )


@pytest.fixture(scope="session")
def expected_sage_result(sample_inputs):
    return shapward.sage(sample_inputs.model, sample_inputs.table, **MULTI_SHARD_OPTIONS)


def upload_inputs(client, sample_inputs):
    """Upload the model and table of `sample_inputs` and return their ids as job keyword arguments."""
    return {
        "model": client.upload_model(sample_inputs.model_file)["id"],
        "data": client.upload_dataset(sample_inputs.csv)["id"],
    }


def assert_results_equal(result, expected):
    assert type(result) is type(expected)
    assert np.abs(expected.values.to_numpy()).max() > 0
    assert result.values.equals(expected.values)
    assert result.errors.equals(expected.errors)
