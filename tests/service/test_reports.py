import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from tests.reports.parsers import ReportParser
from tests.service.conftest import upload_inputs
from tests.support.service import wait_until


def run_shapley_job(service, sample_inputs):
    job_id = service.client.submit("shapley", **upload_inputs(service.client, sample_inputs))["id"]
    service.client.wait(job_id)
    return job_id


def read_report_archives(service, job_id):
    """Return the report archives of `job_id` by path. Their timestamps change if they are re-rendered."""
    return {
        path: service.store.read_bytes(path)
        for path in service.store.list_paths(f"jobs/{job_id}")
        if "/report" in path
    }


def test_reports_are_listed_rendered_once_and_deleted_with_the_job(service, sample_inputs):
    job_id = run_shapley_job(service, sample_inputs)
    file_names = ["report.html", "report.pdf", "figure-beeswarm.svg", "figure-beeswarm.png"]
    with service.create_http_client() as http, ThreadPoolExecutor(4) as pool:
        assert set(file_names) <= set(http.get(f"/v1/jobs/{job_id}/result").json()["files"])
        service.client.result(job_id)
        assert not read_report_archives(service, job_id)

        html_response, pdf_response, svg_response, png_response = pool.map(
            lambda name: http.get(f"/v1/jobs/{job_id}/files/{name}"), file_names
        )
        assert "glucose" in ReportParser(html_response.text).text
        assert "P007" not in ReportParser(html_response.text).text
        assert html_response.headers["content-type"].startswith("text/html")
        assert pdf_response.content.startswith(b"%PDF")
        assert svg_response.content in ReportParser(html_response.text).images
        assert Image.open(io.BytesIO(png_response.content)).format == "PNG"

        cached_archives = read_report_archives(service, job_id)
        assert http.get(f"/v1/jobs/{job_id}/files/report.html").text == html_response.text
        assert read_report_archives(service, job_id) == cached_archives
        assert len(cached_archives) == 2
    with service.create_http_client(service.create_api_key()) as other_tenant_http:
        assert other_tenant_http.get(f"/v1/jobs/{job_id}/files/report.html").status_code == 404
    service.client.delete(job_id)
    wait_until(lambda: not service.list_stored_files(job_id))


def test_single_row_report_is_rendered_on_request_and_not_stored(embedded_service, sample_inputs):
    job_id = run_shapley_job(embedded_service, sample_inputs)
    files_url = f"/v1/jobs/{job_id}/files"
    with embedded_service.create_http_client() as http:
        assert (
            "for row P007"
            in ReportParser(http.get(f"{files_url}/report.html", params={"row": "P007"}).text).text
        )
        assert b"glucose = " in http.get(f"{files_url}/figure-waterfall.svg", params={"row": "P007"}).content
        assert http.get(f"{files_url}/figure-waterfall.svg").status_code == 404
        error_response = http.get(f"{files_url}/report.pdf", params={"row": "nobody"})
        assert (error_response.status_code, "No explained row" in error_response.text) == (422, True)
    assert not read_report_archives(embedded_service, job_id)
    assert "P007" not in embedded_service.log_path.read_text()


def test_cli_writes_report_files(sample_inputs, tmp_path):
    def run_cli(*arguments):
        command = [sys.executable, "-m", "shapward_cli", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    output_directory = tmp_path / "out"
    process = run_cli(
        "shapley", "--model", sample_inputs.model_file, "--data", sample_inputs.csv, "--out", output_directory
    )
    assert str(output_directory / "report.html") in process.stdout, process.stderr
    assert {"report.pdf", "figure-ranking.svg", "figure-ranking.png"} <= {
        path.name for path in output_directory.iterdir()
    }
    assert "--out" in run_cli("report", output_directory, "--row", "P007").stderr
    run_cli(
        "report",
        output_directory,
        "--row",
        "P007",
        "--out",
        tmp_path / "one.html",
        "--units",
        '{"age": "years"}',
    )
    assert "for row P007" in ReportParser((tmp_path / "one.html").read_text("utf-8")).text
