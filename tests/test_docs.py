"""Tests that the documentation's examples run and its links resolve."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.cluster.hierarchy
import skops.io
import typer.main
import xgboost
from sklearn.linear_model import LinearRegression

import shapward
from shapward_cli.main import app
from tests.support.service import Service, build_environment

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE_PATHS = {
    path.stem: path
    for path in [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
}
DOCUMENTED_URL = "http://127.0.0.1:8000"
CODE_FENCE_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)

# Other pages' shell examples install, deploy or contain placeholders: only commands and flags are checked.
EXECUTABLE_SHELL_PAGES = ("tutorial", "cli", "statistics", "study")


def read_code_blocks(page, language):
    return [
        code
        for block_language, code in CODE_FENCE_PATTERN.findall(PAGE_PATHS[page].read_text())
        if block_language == language
    ]


def read_prose(path):
    return CODE_FENCE_PATTERN.sub("", path.read_text())


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("manual"), "serve", "--workers", "2") as service:
        yield service


@pytest.fixture
def example_runner(tmp_path, monkeypatch, service):
    """Functions that run a page's code blocks in a temporary directory, against the test service."""
    monkeypatch.chdir(tmp_path)
    Path("shapward-data").symlink_to(service.data_dir)
    environment_variables = build_environment({}) | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }

    def run_python_blocks(page, namespace):
        for code in read_code_blocks(page, "python"):
            exec(compile(code.replace(DOCUMENTED_URL, service.url), PAGE_PATHS[page].name, "exec"), namespace)
        return SimpleNamespace(**namespace)

    def run_shell_blocks(page):
        script = "".join(
            code for code in read_code_blocks(page, "sh") if not code.startswith("shapward serve")
        )
        command = ["bash", "-euo", "pipefail", "-c", script.replace(DOCUMENTED_URL, service.url)]
        process = subprocess.run(command, env=environment_variables, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    return SimpleNamespace(python=run_python_blocks, shell=run_shell_blocks)


@pytest.fixture
def example_namespace(example_runner, service):
    """The variables that the reference pages assume. Also writes the input files that they read."""
    cohort, rng = shapward.simulate_cohort(200, seed=0), np.random.default_rng(0)
    brain_features = [columns[0] for columns in shapward.brain_groups(cohort.columns).values()][:3]
    table = cohort[["participant_id", "age", "sex", "icv", *brain_features]].assign(
        glucose=cohort.age + rng.normal(50, 8, 200), ldl=cohort.age + rng.normal(70, 15, 200)
    )
    features = table[[*brain_features, "glucose", "ldl"]]
    table = table.assign(diabetes=table.glucose + rng.normal(0, 8, 200) > 105, status=rng.integers(0, 5, 200))
    train, test = table[:120], table[120:]
    model = xgboost.XGBRegressor(n_estimators=20, max_depth=3, n_jobs=1).fit(features[:120], train.age)
    values = shapward.interactions(model, test)

    model.save_model("model.json")
    table.to_excel("cohort.xlsx", index=False)
    np.save("tensor.npy", values.dense())
    explained_rows = test[["participant_id", *features]]
    files = {
        "cohort.csv": table,
        "heart.csv": table[["age", "glucose", "ldl", "status"]],
        "training.csv": train,
        "test.csv": test,
        "new.csv": test,
        "features.csv": explained_rows,
        "outcome.csv": test[["participant_id"]].assign(death=test.diabetes),
        "shap.csv": values.values.assign(participant_id=test.participant_id.to_numpy()),
        "aseg.tsv": table[["participant_id", *brain_features[2:]]],
        "lh.thickness.tsv": table[["participant_id", *brain_features[:2]]],
        "people.csv": table[["age", "participant_id"]].rename(columns={"participant_id": "FILE_ID"}),
    }
    for name, content in files.items():
        content.to_csv(name, index=False, sep="\t" if name.endswith(".tsv") else ",")
    return {
        "shapward": shapward,
        "scipy": scipy,
        "skops": skops,
        "url": service.url,
        "key": service.key,
        "table": table,
        "features": features,
        **dict.fromkeys(["train", "training"], train),
        **dict.fromkeys(["test", "data", "new_table"], test),
        **dict.fromkeys(["model", "booster"], model),
        "lgbm": lightgbm.LGBMRegressor(n_estimators=2, n_jobs=1, verbose=-1).fit(features, table.age),
        "cat": catboost.CatBoostRegressor(
            iterations=2, thread_count=1, silent=True, allow_writing_files=False
        ).fit(features, table.age),
        "estimator": LinearRegression().fit(features, table.age),
    }


def test_tutorial_produces_documented_results(example_runner):
    namespace = example_runner.python("tutorial", {})
    assert set(namespace.values.ranking.player[:2]) == {"bmi", "log_triglycerides"}
    evidence = namespace.found.findings.query("kind == 'effect'").set_index("feature").evidence
    assert (evidence["bmi"], evidence["age"]) == ("adjusted", "model")
    assert len(namespace.study.refits) == 8 and "Stability" in Path("report.html").read_text()

    stdout = example_runner.shell("tutorial")
    assert '"successful"' in stdout and Path("report.pdf").read_bytes().startswith(b"%PDF")
    np.testing.assert_allclose(
        pd.read_csv("values/values.csv").iloc[:, 1:], namespace.values.values, atol=1e-9
    )
    assert '"base_value"' in stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGE_PATHS if read_code_blocks(page, "python") and page != "tutorial"]
)
def test_python_examples_run(example_runner, example_namespace, page):
    example_runner.python(page, example_namespace)


@pytest.mark.parametrize("page", EXECUTABLE_SHELL_PAGES[1:])
def test_shell_examples_run(example_runner, example_namespace, page):
    example_runner.shell(page)
    assert list(Path().glob("*/report.html"))


@pytest.mark.parametrize("page", PAGE_PATHS)
def test_documented_commands_and_flags_exist(page):
    lines = "".join(read_code_blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^shapward (.*)", lines, re.MULTILINE):
        command, tokens = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "get_command"):
            command = command.get_command(None, tokens.pop(0))
        assert command, line
        flags = {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}
        assert {token for token in tokens if token.startswith("--")} <= flags, line


def read_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def read_links(path):
    """Yield (target path, anchor) for each relative link in the Markdown file `path`."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(path)):
        name, _, anchor = link.partition("#")
        yield (path.parent / name).resolve() if name else path, anchor


@pytest.mark.parametrize("page", PAGE_PATHS)
def test_links_resolve(page):
    for target_path, anchor in read_links(PAGE_PATHS[page]):
        assert target_path.exists(), target_path
        assert not anchor or anchor in read_anchors(target_path), f"{target_path.name}#{anchor}"


def test_readme_links_to_every_page():
    linked_paths = {target_path for target_path, _ in read_links(PAGE_PATHS["README"])}
    assert not [page for page, path in PAGE_PATHS.items() if page != "README" and path not in linked_paths]
