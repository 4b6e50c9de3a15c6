"""Load tests of the service on the SQLite and server stacks. Clients and servers all run on this machine."""

import http.client
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import xgboost

import shapward
from benchmarks.harness import Comparison, Timing, measure_cpu_time, register_task
from benchmarks.workloads import build_paper_workload
from shapward_jobs.database.schema import steps
from tests.support.servers import PostgresServer, RedisServer, S3Server
from tests.support.service import Service, wait_until

N_CLIENTS, N_POLLS = 100, 15
N_SMALL_JOBS = 8
LONG_JOB_SECONDS = 60


@contextmanager
def start_service(stack: str, worker_count: int) -> Iterator[Service]:
    with ExitStack() as exit_stack:
        server_classes = (
            {"database_url": PostgresServer, "broker_url": RedisServer, "store_url": S3Server}
            if stack == "servers"
            else {}
        )
        urls = {
            name: exit_stack.enter_context(server_class()).create_url()
            for name, server_class in server_classes.items()
        }
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        yield exit_stack.enter_context(Service(directory, "serve", workers=worker_count, **urls))


def prepare_long_job(client: shapward.Client, target_seconds: float) -> dict[str, Any]:
    """Upload the inputs of a conditional job of about `target_seconds` CPU time, and return its keywords."""
    workload, model = build_paper_workload(), shapward.load_model(build_paper_workload().model_path)
    options = {"method": "conditional", "approach": "gaussian", "groups": workload.groups}
    explain_rows = partial(shapward.shapley, model, background=workload.background, threads=1, **options)
    trial_timing = measure_cpu_time(
        lambda: explain_rows(workload.explained_rows),
        warm_up=lambda: explain_rows(workload.explained_rows[:2]),
    )
    rows = workload.train[: int(len(workload.explained_rows) * target_seconds / trial_timing.seconds)]
    return options | {
        "model": client.upload_model(workload.model_path),
        "data": client.upload_dataset(rows),
        "background": client.upload_dataset(workload.background),
    }


def benchmark_polling(stack: str) -> Comparison:
    """Measure p99 polling latency. Each client has a separate API key, connection and phase offset."""
    with start_service(stack, 2) as service:
        job_id = service.client.submit("shapley", **prepare_long_job(service.client, 5 * N_POLLS))["id"]
        api_keys = [service.create_api_key("read", "default") for _ in range(N_CLIENTS)]
        wait_until(lambda: len(service.list_running_steps(job_id)) == 2)
        start_times = time.monotonic() + 0.5 + np.random.default_rng(0).random(N_CLIENTS)
        with ThreadPoolExecutor(N_CLIENTS) as pool:
            measurements = np.concatenate(
                list(pool.map(partial(_poll_job, service.url, job_id), api_keys, start_times))
            )
        is_running = service.client.get(job_id)["status"] == "running"
    latencies, n_errors = measurements[:, 0], int((measurements[:, 1] != 200).sum())
    note = (
        f"p99 of {len(measurements):,} polls; median {1000 * np.median(latencies):.0f} ms, {n_errors} errors"
    )
    return Comparison(
        Timing(np.quantile(latencies, 0.99)), Timing(0.1), note, is_valid=is_running and not n_errors
    )


def _poll_job(url: str, job_id: str, api_key: str, start_time: float) -> list[tuple[float, int]]:
    """Return (latency, status code) per request, timed from its schedule to avoid coordinated omission."""
    measurements = []
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        for scheduled_time in start_time + np.arange(N_POLLS):
            time.sleep(max(scheduled_time - time.monotonic(), 0))
            connection.request("GET", f"/v1/jobs/{job_id}", headers={"Authorization": f"Bearer {api_key}"})
            with connection.getresponse() as response:
                response.read()
                measurements.append((time.monotonic() - scheduled_time, response.status))
    return measurements


def benchmark_queue_time(stack: str) -> Comparison:
    """Measure the queue time of sequential small jobs, submitted from the start of a same-tenant study."""
    cohort = shapward.simulate_cohort(10_000)
    rows = cohort.select_dtypes("number").iloc[:300, -10:]
    model = xgboost.XGBRegressor(max_depth=3).fit(rows, cohort["age"][:300])
    with start_service(stack, 2) as service:
        client, queue_times = service.client, []
        small_job_inputs = {"model": client.upload_model(model), "data": client.upload_dataset(rows)}
        study_job = client.submit("study", data=cohort, outcome="age", groups="brain-16")
        for _ in range(N_SMALL_JOBS):
            start_time = time.monotonic()
            job = client.submit("shapley", **small_job_inputs)
            while client.get(job)["status"] == "accepted":
                time.sleep(0.05)
            queue_times.append(time.monotonic() - start_time)
            time.sleep(1)
        is_running = client.get(study_job)["status"] == "running"
    note = f"maximum of {len(queue_times)} queue times; median {np.median(queue_times):.1f} s"
    return Comparison(Timing(max(queue_times)), Timing(5), note, is_valid=is_running)


def benchmark_worker_scaling(stack: str) -> Comparison:
    with start_service(stack, 1) as service:
        job_spec = prepare_long_job(service.client, LONG_JOB_SECONDS)
        one_worker_timing = _time_job(service, job_spec, 1)
        with Service(service.log_path.parent, "worker", **service.settings | {"workers": 1}):
            two_worker_timing = _time_job(service, job_spec, 2)
    return Comparison(
        two_worker_timing,
        one_worker_timing,
        "wall-clock time",
        is_valid=two_worker_timing.result.values.equals(one_worker_timing.result.values),
    )


def _time_job(service: Service, job_spec: dict[str, Any], n_workers: int) -> Timing:
    """Time `job_spec` after a warm-up job has loaded the model and kernels in all `n_workers` workers."""
    client, warm_workers = service.client, set()
    warm_up_job_id = client.submit("shapley", **job_spec)["id"]
    finished_shards_query = steps.select().where(steps.c.state == "done", steps.c.shard.is_not(None))
    wait_until(
        lambda: (
            warm_workers.update(step.worker for step in service.database.fetch_rows(finished_shards_query))
            or len(warm_workers) == n_workers
        )
    )
    client.cancel(warm_up_job_id)
    time.sleep(2)  # Wait for the cancelled job's running shards.
    start_time = time.monotonic()
    job = client.wait(client.submit("shapley", **job_spec))
    return Timing(time.monotonic() - start_time, result=client.result(job))


for _stack in ("sqlite", "servers"):
    register_task(f"operation-polls-{_stack}", baseline_name="100 ms", target_speedup=1)(
        partial(benchmark_polling, _stack)
    )
    register_task(f"operation-small-{_stack}", baseline_name="five seconds", target_speedup=1)(
        partial(benchmark_queue_time, _stack)
    )
    register_task(f"operation-two-{_stack}", baseline_name="one worker", target_speedup=1.8)(
        partial(benchmark_worker_scaling, _stack)
    )
