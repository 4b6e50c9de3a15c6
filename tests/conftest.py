import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def require_dependency(is_available, reason):
    """Skip the test with `reason` unless `is_available`. In CI, which has all dependencies, fail instead."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared_directory():
    """The directory `../shared`, which contains public data sets and reference results."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    require_dependency((directory / "reference").is_dir(), "requires the directory ../shared/reference")
    return directory
