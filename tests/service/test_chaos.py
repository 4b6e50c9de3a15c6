"""Chaos test: run 200 jobs on two gateways and two worker nodes while injecting faults in sequence."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
import redis
from sqlalchemy import func, select
from sqlalchemy.exc import OperationalError

import shapward
from shapward_jobs.database.schema import UNFINISHED_STATUSES, jobs, steps
from tests.service.conftest import assert_results_equal, upload_inputs
from tests.support.servers import PostgresServer, RedisServer
from tests.support.service import Service, wait_until

JOB_COUNT, MAX_BACKLOG = 200, 15
LEASE_SECONDS = 4


def build_job_parameters(job_index):
    """Return the job kind and options for `job_index`. Seeds are unique; SAGE jobs have several stages."""
    if job_index % 2:
        return "shapley", {"method": "conditional", "approach": "gaussian", "seed": job_index}
    return "sage", {"outcome": "stay", "tolerance": 1e-9, "max_rounds": 30, "seed": job_index}


class Deployment:
    def __init__(self, exit_stack, directory_factory, s3):
        self.postgres, self.redis = (
            exit_stack.enter_context(PostgresServer()),
            exit_stack.enter_context(RedisServer()),
        )
        self.settings = {
            "database_url": self.postgres.create_url(),
            "broker_url": self.redis.create_url(),
            "store_url": s3.create_url(),
            "lease_seconds": LEASE_SECONDS,
            "workers": 1,
        }
        services = [
            exit_stack.enter_context(Service(directory_factory.mktemp(command), command, **self.settings))
            for command in ("gateway", "gateway", "worker", "worker")
        ]
        self.gateways, self.worker_nodes, self.database = services[:2], services[2:], services[0].database

    def count_jobs(self, *conditions):
        with suppress(OperationalError):
            return self.database.fetch_rows(select(func.count()).select_from(jobs).where(*conditions))[0][0]
        return 0

    def get_leased_tasks(self, worker):
        conditions = steps.c.state == "running", steps.c.worker == worker.cmdline()[-1]
        return self.database.fetch_rows(select(steps.c.job_id).where(*conditions))

    def kill_worker(self):
        self.worker_nodes[0].suspend_worker_during_step().kill()

    def kill_worker_node(self):
        worker = self.worker_nodes[1].suspend_worker_during_step()
        self.worker_nodes[1].stop_process(signal.SIGKILL)
        with suppress(psutil.NoSuchProcess):
            worker.kill()
        self.worker_nodes[1].start_process()

    def kill_gateway(self):
        self.gateways[1].stop_process(signal.SIGKILL)
        self.gateways[1].start_process()

    def suspend_worker_node(self):
        """Suspend a node until its worker loses the lease. The resumed worker attempts a stale commit."""
        worker = self.worker_nodes[0].suspend_worker_during_step()
        self.worker_nodes[0].process.suspend()
        try:
            wait_until(lambda: not self.get_leased_tasks(worker))
        finally:
            worker.resume()
            self.worker_nodes[0].process.resume()

    def flush_redis(self):
        with redis.Redis.from_url(self.settings["broker_url"]) as client:
            client.flushall()

    def restart_redis(self):
        self.redis.stop_process()
        self.redis.start_process()

    def restart_postgresql(self):
        self.postgres.stop_process()
        time.sleep(LEASE_SECONDS + 1)
        self.postgres.start_process()


@pytest.mark.timeout(1200)
def test_accepted_jobs_match_library_results_under_injected_faults(tmp_path_factory, s3, sample_inputs):
    with ExitStack() as exit_stack:
        deployment = Deployment(exit_stack, tmp_path_factory, s3)
        clients = [
            shapward.Client(gateway.url, deployment.gateways[0].key) for gateway in deployment.gateways
        ]
        inputs = upload_inputs(clients[0], sample_inputs)
        fault_injectors = [
            deployment.kill_worker,
            deployment.flush_redis,
            deployment.kill_gateway,
            deployment.suspend_worker_node,
            deployment.restart_postgresql,
            deployment.kill_worker_node,
            deployment.kill_worker,
            deployment.restart_redis,
        ]

        def submit_job(job_index):
            job_kind, options = build_job_parameters(job_index)
            return clients[job_index // 2 % 2].submit(job_kind, **inputs, **options)["id"]

        # Inject each fault while a batch of `jobs_per_fault` jobs is being submitted and run.
        accepted_job_ids, jobs_per_fault = [], JOB_COUNT // len(fault_injectors)
        with ThreadPoolExecutor(2) as pool:
            for inject_fault in fault_injectors:
                futures = [
                    pool.submit(submit_job, len(accepted_job_ids) + offset)
                    for offset in range(jobs_per_fault)
                ]
                futures[jobs_per_fault // 3].result()
                # If the workers have finished every job, add more: a fault must affect an unfinished job.
                while not deployment.count_jobs(jobs.c.status.in_(UNFINISHED_STATUSES)):
                    futures.append(pool.submit(submit_job, len(accepted_job_ids) + len(futures)))
                    futures[-1].result()
                inject_fault()
                accepted_job_ids += [future.result() for future in futures]
                wait_until(
                    lambda: deployment.count_jobs(jobs.c.status.in_(UNFINISHED_STATUSES)) <= MAX_BACKLOG,
                    timeout_seconds=300,
                )

        assert len(set(accepted_job_ids)) == deployment.count_jobs() == len(accepted_job_ids) >= JOB_COUNT
        for job_index, job_id in enumerate(accepted_job_ids):
            job_kind, options = build_job_parameters(job_index)
            expected = getattr(shapward, job_kind)(sample_inputs.model, sample_inputs.csv, **options)
            assert_results_equal(clients[0].result(clients[1].wait(job_id, timeout=300)), expected)
        assert not deployment.database.fetch_rows(select(steps))
        wait_until(
            lambda: (
                not [path for path in deployment.gateways[0].store.list_paths("jobs") if "/shards/" in path]
            )
        )
