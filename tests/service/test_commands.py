"""The `shapward` command-line interface."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import shapward
from shapward.methods.sage.options import SageOptions
from shapward.options.parsing import from_text
from shapward.registry import METHODS
from shapward_cli.main import app
from tests.service.conftest import assert_results_equal


def invoke_cli(*arguments, **variables):
    unset_variables = {"SHAPWARD_URL": None, "SHAPWARD_KEY": None}
    return CliRunner().invoke(
        app, list(map(str, arguments)), env=unset_variables | variables, catch_exceptions=False
    )


@pytest.fixture(params=["in process", "on a service"])
def service_variables(request):
    if request.param == "in process":
        return {}
    service = request.getfixturevalue("embedded_service")
    return {"SHAPWARD_URL": service.url, "SHAPWARD_KEY": service.key}


def test_commands_apply_file_options(service_variables, sample_inputs, tmp_path):
    table = sample_inputs.table
    with pd.ExcelWriter(tmp_path / "book.xlsx") as writer:
        table[:5].to_excel(writer, sheet_name="Pilot", index=False)
        table.to_excel(writer, sheet_name="Main", index=False)
    notes_row = ":".join(f"note {index}" for index in range(table.shape[1]))
    (tmp_path / "data.txt").write_text(f"{notes_row}\n{table.to_csv(sep=':', index=False)}", "utf-32-le")
    cli_result = invoke_cli(
        *("shapley", "--model", sample_inputs.model_file, "--out", tmp_path / "values", "--no-report"),
        *("--data", tmp_path / "data.txt", "--background", tmp_path / "book.xlsx", "--sheet", "Main"),
        *("--header-rows", '{"data.txt": [2]}', "--encoding", "utf-32-le", "--separator", ":"),
        **service_variables,
    )
    assert cli_result.exit_code == 0, cli_result.output
    expected = shapward.shapley(sample_inputs.model, sample_inputs.csv, background=sample_inputs.csv)
    pd.testing.assert_frame_equal(shapward.load_result(tmp_path / "values").values, expected.values)


def test_commands_chain_through_result_directories(service_variables, sample_inputs, tmp_path):
    groups = {"size": ["age", "weight"]}
    (tmp_path / "groups.json").write_text(json.dumps(groups), encoding="utf-8-sig")
    sample_inputs.table.iloc[:, :4].to_csv(tmp_path / "left.csv", index=False)
    sample_inputs.table.iloc[:, [4, 5, 6, 7, 0]].to_csv(tmp_path / "right.csv", index=False)
    cli_result = invoke_cli(
        *(
            "shapley",
            "--model",
            sample_inputs.model_file,
            "--background",
            sample_inputs.csv,
            "--out",
            tmp_path / "values",
        ),
        *("--data", tmp_path / "left.csv", "--data", tmp_path / "right.csv"),
        *("--id-columns", "right.csv=patient_id", "--groups", tmp_path / "groups.json"),
        **service_variables,
    )
    assert cli_result.exit_code == 0, cli_result.output
    assert "size" in cli_result.stdout
    assert "100%" in cli_result.stderr
    expected = shapward.shapley(sample_inputs.model, sample_inputs.csv, groups=groups)
    assert_results_equal(shapward.load_result(tmp_path / "values"), expected)

    flags = (
        "--data",
        sample_inputs.csv,
        "--outcome",
        "stay",
        "--rows",
        "training",
        "--out",
        tmp_path / "tests",
    )
    cli_result = invoke_cli("validity", "--values", tmp_path / "values", *flags, **service_variables)
    assert cli_result.exit_code == 0, cli_result.output
    assert len(shapward.load_result(tmp_path / "tests").table) == 5


def test_patterns_command_prints_findings(sample_inputs, tmp_path):
    shapward.shapley(sample_inputs.model, sample_inputs.csv).save(tmp_path / "values")
    cli_result = invoke_cli("patterns", "--values", tmp_path / "values", "--out", tmp_path / "out")
    assert f"[model] {shapward.load_result(tmp_path / 'out').findings.sentence[0]}" in cli_result.stdout


def test_invalid_input_prints_error_and_preserves_existing_output(service_variables, sample_inputs, tmp_path):
    flags = (
        "sage",
        "--model",
        sample_inputs.model_file,
        "--data",
        sample_inputs.csv,
        "--out",
        tmp_path / "out",
    )
    failed_result = invoke_cli(*flags, "--outcome", "death", **service_variables)
    assert (failed_result.exit_code, failed_result.stderr[:6], "death" in failed_result.stderr) == (
        1,
        "Error:",
        True,
    )
    assert not (tmp_path / "out").exists()

    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "values.csv").write_text("precious")
    assert "--overwrite" in invoke_cli(*flags, "--outcome", "stay", **service_variables).stderr
    assert (tmp_path / "out" / "values.csv").read_text() == "precious"
    assert invoke_cli(*flags, "--outcome", "stay", "--overwrite", **service_variables).exit_code == 0
    assert (tmp_path / "out" / "values.csv").read_text().startswith("player,value,error")


@pytest.mark.parametrize(
    ("option_name", "text", "expected_value"),
    [
        ("groups", "4", 4),
        ("groups", "brain-16", "brain-16"),
        ("groups", '{"a": ["x, y", "z"]}', {"a": ["x, y", "z"]}),
        ("positive", "1,2, 3", [1, 2, 3]),
        ("positive", "yes", "yes"),
        ("positive", '["Died, in hospital"]', ["Died, in hospital"]),
        ("outcome", "2019", "2019"),
        ("outcome", "Age, years", "Age, years"),
        ("outcome", "[Na]", "[Na]"),
    ],
)
def test_option_text_is_parsed_by_option_type(option_name, text, expected_value):
    assert getattr(from_text(SageOptions, {"outcome": "y", option_name: text}), option_name) == expected_value


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_every_input_and_option_has_a_flag(method):
    help_text = invoke_cli(method.name.replace("_", "-"), "--help").stdout
    for name in [*(input_spec.name for input_spec in method.inputs), *method.options.model_fields]:
        assert f"--{name.replace('_', '-')} " in help_text


def test_help_imports_no_heavy_dependencies():
    command_line = [sys.executable, "-X", "importtime", "-m", "shapward_cli", "--help"]
    process = subprocess.run(command_line, capture_output=True, text=True, check=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"numpy", "pandas", "fastapi", "sqlalchemy", "celery", "httpx", "rich"}


def test_keys_create_prints_only_a_valid_key(embedded_service):
    command_line = [sys.executable, "-m", "shapward_cli", "keys", "create", "--tenant", "Ward 7"]
    key = subprocess.check_output(
        [*command_line, "--data-dir", embedded_service.data_dir], text=True
    ).removesuffix("\n")
    with embedded_service.create_http_client(key) as http:
        assert http.get("/v1/jobs").json() == {"items": [], "next": None}


def test_serve_reports_port_in_use(embedded_service, tmp_path):
    port = embedded_service.settings["port"]
    command_line = [sys.executable, "-m", "shapward_cli", "serve", "--port", port, "--data-dir", tmp_path]
    process = subprocess.run(command_line, capture_output=True, text=True, timeout=60)
    assert (process.returncode, f"port {port}" in process.stderr) == (1, True)


def test_openapi_file_is_current():
    committed_schema = json.loads((Path(__file__).parents[2] / "openapi" / "openapi.json").read_bytes())
    assert json.loads(invoke_cli("openapi").stdout) == committed_schema, (
        "openapi.json is outdated: run `make openapi`"
    )
