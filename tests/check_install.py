"""Test that an installed service runs a study, serves its report and compiles each kernel only once.

Each case installs every dependency and compiles every kernel, so `make test` excludes this file. Run it
with `pytest tests/check_install.py`. The git cases install the last commit.
"""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
from sklearn.datasets import load_diabetes

from tests.conftest import require_dependency
from tests.support.service import Service

REPOSITORY_ROOT = Path(__file__).parents[1]
UV_EXECUTABLE = shutil.which("uv") or REPOSITORY_ROOT / ".tools/bin/uv"

# numba emits this event for every compilation, cacheable or not, but not for a load from its disk cache.
COMPILE_LISTENER_SOURCE = """
import os
from numba.core import event

class CompileListener(event.Listener):
    def on_start(self, compilation):
        with open(os.environ["COMPILED"], "a") as file:
            print(compilation.data["dispatcher"], file=file)

    def on_end(self, compilation):
        pass

event.register("numba:compile", CompileListener())
"""


def install_package(directory, python_version, source):
    """Install from `source` into a new venv with the latest allowed dependencies, and return its path."""
    pyenv_interpreters = Path.home().glob(f".pyenv/versions/{python_version}.*/bin/python")
    interpreter = next(pyenv_interpreters, None) or shutil.which(f"python{python_version}")
    require_dependency(interpreter, f"requires Python {python_version}")
    subprocess.run(
        [UV_EXECUTABLE, "venv", "--quiet", "--python", interpreter, directory / "venv"], check=True
    )
    package = f"shapward @ git+{REPOSITORY_ROOT.as_uri()}"
    if source == "wheel":
        # uv builds the wheel from the source distribution, so this tests both.
        subprocess.run(
            [UV_EXECUTABLE, "build", "--quiet", "--out-dir", directory, REPOSITORY_ROOT], check=True
        )
        (package,) = directory.glob("*.whl")
    subprocess.run(
        [UV_EXECUTABLE, "pip", "install", "--quiet", "--python", directory / "venv", package], check=True
    )
    return directory / "venv"


@contextmanager
def make_read_only(venv_directory):
    """Temporarily make the directories read-only. Files are skipped: they are links into uv's cache."""
    directories = [directory for directory, _, _ in os.walk(venv_directory)]
    subprocess.run(["chmod", "a-w", *directories], check=True)
    try:
        yield
    finally:
        subprocess.run(["chmod", "u+w", *directories], check=True)


def run_study(service):
    table = load_diabetes(as_frame=True, scaled=False).frame[["age", "sex", "bmi", "bp", "target"]][:150]
    data = service.client.upload_dataset(table)
    job = service.client.submit("study", data=data, outcome="target", n_estimators=20, max_depth=3, folds=3)
    service.client.wait(job)
    assert service.client.explain(job, table[:1], background=data)["explanations"][0]["values"]["bmi"]
    with service.create_http_client() as http:

        def fetch_path(path):
            return http.get(path).raise_for_status()

        assert "What predicts target" in fetch_path(f"/v1/jobs/{job['id']}/files/report.html").text
        assert fetch_path(f"/v1/jobs/{job['id']}/files/report.pdf").content.startswith(b"%PDF")
        for page in ("/", "/docs"):
            asset_urls = re.findall(r'(?:src|href)="([^"#]+)"', fetch_path(page).text)
            assert len(asset_urls) > 1 and all(
                fetch_path(asset_url).content for asset_url in asset_urls if "//" not in asset_url
            )
        assert "/v1/jobs" in fetch_path("/openapi.json").json()["paths"]


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("python_version", ["3.11", "3.12"])
def test_installed_service_runs_study_and_caches_kernels(tmp_path, monkeypatch, python_version, source):
    """The wheel's venv is read-only, so compiled kernels must be written to the user's cache directory."""
    venv_directory = install_package(tmp_path, python_version, source)
    (site_packages,) = venv_directory.glob("lib/*/site-packages")
    git_command = ["git", "ls-tree", "-r", "--name-only", "HEAD", "services", "shared", "workers"]
    tracked_files = subprocess.run(
        git_command, cwd=REPOSITORY_ROOT, check=True, capture_output=True, text=True
    ).stdout.split()
    assert tracked_files and not [
        name for name in tracked_files if not (site_packages / name.partition("/")[2]).exists()
    ]

    (site_packages / "sitecustomize.py").write_text(COMPILE_LISTENER_SOURCE)
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "NUMBA_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name in ("XDG_CACHE_HOME", "PYTHONPYCACHEPREFIX", "COMPILED"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    # Drop CAP_DAC_OVERRIDE, with which root can write to read-only directories.
    privilege_drop_prefix = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    compilation_logs = []
    with make_read_only(venv_directory) if source == "wheel" else nullcontext():
        for _ in range(2):
            (tmp_path / "compiled").write_text("")
            service = Service(tmp_path, "serve")
            service.command = [
                *privilege_drop_prefix,
                venv_directory / "bin/shapward",
                "serve",
                "--workers",
                "1",
            ]
            with service:
                run_study(service)
            compilation_logs.append((tmp_path / "compiled").read_text())
    assert compilation_logs[0] and not compilation_logs[1]
    assert any(site_packages.rglob("*.nbi")) == (source == "git")
    shutil.rmtree(venv_directory)
