"""Generate requests from the OpenAPI file with schemathesis and validate the responses against it."""

import json
import subprocess
import sys
from pathlib import Path

import shapward
from tests.service.conftest import upload_inputs

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
HOOKS_SOURCE = """
import json, os, schemathesis

IDS = json.loads(os.environ["IDS"])

@schemathesis.hook
def before_call(context, case, kwargs):
    # Substitute existing ids: with generated ids, nearly every request would return 404.
    if isinstance(case.body, dict):
        case.body.update({name: id for name, id in IDS.items() if isinstance(case.body.get(name), str)})
    if case.method == "GET" and case.path.startswith("/v1/jobs/{id}") and len(str(case.path_parameters)) % 2:
        case.path_parameters["id"] = IDS["values"]
    if case.path.endswith("{id}") and case.query:
        case.query.pop("wait", None)
    if case.headers:
        case.headers.pop("Prefer", None)
"""


def test_generated_requests_get_no_5xx_and_responses_match_schema(
    service, sample_inputs, tmp_path, monkeypatch
):
    key = service.create_api_key("admin")
    client = shapward.Client(service.url, key)
    ids = upload_inputs(client, sample_inputs)
    ids |= {"background": ids["data"], "values": client.wait(client.submit("shapley", **ids))["id"]}
    (tmp_path / "hooks.py").write_text(HOOKS_SOURCE)
    monkeypatch.setenv("IDS", json.dumps(ids))
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", "hooks")

    def run_schemathesis(*options):
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            Path(__file__).parents[2] / "openapi/openapi.json",
        ]
        command += [
            "--url",
            service.url,
            "--header",
            f"Authorization: Bearer {key}",
            "--checks",
            ",".join(CHECKS),
        ]
        command += [
            "--seed",
            "1",
            "--max-examples",
            "25",
            "--suppress-health-check",
            "all",
            "--request-timeout",
            "120",
        ]
        process = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout[-8000:] + process.stderr[-2000:]

    try:
        # Run DELETE requests last, because they remove the inputs and finally the API key.
        run_schemathesis("--exclude-method", "DELETE", "--phases", "examples,coverage,fuzzing")
    finally:
        client.delete(ids["data"], cascade=True)
    run_schemathesis("--include-method", "DELETE", "--phases", "examples,coverage,fuzzing")
