"""The entry point of a worker process. The supervisor runs `python -m shapward_worker NAME`."""

import os
import sys

from celery import signals

from shapward_jobs.runtime.processes import initialize_child_process

NICENESS = 5


def main(worker_name: str) -> None:
    settings, _ = initialize_child_process()

    # Slow imports follow `initialize_child_process`, so the process exits if its parent exits during them.
    from shapward_jobs.backend import Backend
    from shapward_jobs.queue.broker import RUN_STEP_TASK_NAME
    from shapward_jobs.runtime.input_loader import import_methods
    from shapward_worker.compile_lock import install_compile_lock
    from shapward_worker.standby_thread import start_standby_thread
    from shapward_worker.worker import Worker

    import_methods()
    install_compile_lock(settings.data_dir / "compile.lock")
    backend = Backend(settings)
    worker = Worker(backend, worker_name)

    @backend.broker.app.task(name=RUN_STEP_TASK_NAME)
    def run_step(job_id: str, step_number: int) -> None:
        worker.handle_message(job_id, step_number)

    # Connecting a receiver to this signal stops Celery from reconfiguring logging.
    signals.setup_logging.connect(lambda **_: None, weak=False)
    # Use the solo pool, because XGBoost and numba are not fork-safe.
    consumer = backend.broker.app.Worker(
        hostname=worker_name,
        pool="solo",
        concurrency=1,
        quiet=True,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    with worker:
        start_standby_thread(backend, worker)
        # Run steps at a lower priority than a gateway on the same cores. On Linux, niceness is per thread,
        # so the heartbeat and standby threads keep their priority.
        os.nice(NICENESS)
        consumer.start()


if __name__ == "__main__":
    main(sys.argv[1])
