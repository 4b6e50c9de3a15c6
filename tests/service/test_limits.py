"""Memory limits and timeouts of file processes and workers, and their isolation from the gateway."""

import os

import anyio
import pytest

import shapward
from shapward_gateway.sandbox.process_pool import Sandbox, SandboxError
from shapward_jobs.runtime.processes import kill_child
from shapward_jobs.settings import Settings
from tests.support.service import Service, wait_until


@pytest.mark.parametrize(
    ("limit_settings", "expected_message"),
    [({"memory_limit_mb": 20}, "20 MB"), ({"read_seconds": 0.1}, r"0\.1 seconds")],
)
def test_file_process_exceeding_limit_is_terminated(tmp_path, limit_settings, expected_message):
    sandbox = Sandbox(Settings(data_dir=tmp_path, **limit_settings))
    (child,) = sandbox._file_pool.idle_processes
    # Reading a FIFO that has no writer blocks indefinitely.
    os.mkfifo(tmp_path / "model")
    with pytest.raises(shapward.LimitError, match=expected_message):
        anyio.run(lambda: sandbox.run_task("read_model", path=str(tmp_path / "model"), options={}))
    assert child.returncode is not None
    kill_child(*sandbox._file_pool.idle_processes)


def test_repeated_file_process_crash_is_reported(tmp_path, monkeypatch):
    sandbox = Sandbox(Settings(data_dir=tmp_path))
    monkeypatch.setattr("shapward_gateway.sandbox.process_pool.write_line", lambda child, _: child.kill())
    with pytest.raises(SandboxError, match="signal 9"):
        anyio.run(lambda: sandbox.run_task("read_model", path="", options={}))
    kill_child(*sandbox._file_pool.idle_processes)


def test_worker_exceeding_memory_limit_is_replaced(tmp_path):
    with Service(tmp_path, "worker", workers=1, memory_limit_mb=20) as service:
        wait_until(lambda: "exceeded the memory limit of 20 MB" in service.log_path.read_text())


def test_gateway_survives_killed_file_processes_and_loads_no_model_library(embedded_service, sample_inputs):
    for file_process in embedded_service.find_children("shapward_gateway.sandbox.file_process"):
        file_process.kill()
    embedded_service.client.shapley(sample_inputs.model, sample_inputs.csv)
    (gateway,) = embedded_service.find_children("shapward_gateway")
    if hasattr(gateway, "memory_maps"):
        mapped_paths = " ".join(region.path for region in gateway.memory_maps())
        assert "pydantic_core" in mapped_paths
        assert not [name for name in ("llvmlite", "xgboost", "onnxruntime") if name in mapped_paths]
