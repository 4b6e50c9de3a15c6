"""Periodic tasks, in a thread and on the gateway's event loop."""

import asyncio
import logging
import queue

from shapward_gateway.periodic_tasks import start_periodic_task
from shapward_jobs.runtime.periodic import PeriodicTask

log = logging.getLogger("shapward.test")


def test_task_continues_after_errors_and_logs_each_outage_once(caplog):
    failures = [True, True, False, False, True]

    def run_iteration():
        if len(failures) == 1:
            task.stop_loop()
        if failures.pop(0):
            raise OSError("Jane Roe")

    task = PeriodicTask("Polling", run_iteration, 0, log)
    with caplog.at_level(logging.INFO, log.name):
        task.run_until_stopped()
    assert caplog.messages == ["Polling failed (OSError).", "Polling recovered.", "Polling failed (OSError)."]


def test_trigger_skips_the_interval():
    runs = queue.SimpleQueue()
    task = PeriodicTask("Polling", lambda: runs.put("run"), 3600, log)
    task.start_thread()
    assert runs.get(timeout=60) == "run"
    task.trigger_run()
    assert runs.get(timeout=60) == "run"
    task.stop_loop()


def test_coroutine_runs_on_the_event_loop_of_the_caller():
    async def check_event_loop():
        loops = asyncio.Queue()

        async def record_event_loop():
            loops.put_nowait(asyncio.get_running_loop())

        task = start_periodic_task("Polling", record_event_loop, 3600)
        assert await asyncio.wait_for(loops.get(), 60) is asyncio.get_running_loop()
        task.stop_loop()

    asyncio.run(check_event_loop())
