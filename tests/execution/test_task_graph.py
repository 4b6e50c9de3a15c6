"""Tests of task graph execution, including resumption from the stored shard outputs alone."""

from collections import Counter

import numpy as np
import pytest

from shapward.execution import runner
from shapward.execution.computation import Computation, Stage
from shapward.execution.task_graph import MAX_ACTIVE_TASKS, SingleShardComputation, TaskGraph, TaskList


class DoublingComputation(Computation):
    """A computation with three stages, each of which doubles the output of the previous stage."""

    def __init__(self, initial_value, call_counts):
        self.initial_value, self.call_counts = initial_value, call_counts

    def plan_stage(self, finished_shards):
        return Stage(
            [(len(finished_shards),)] if len(finished_shards) < 3 else [], (len(finished_shards) + 1) / 3
        )

    def run_shard(self, shard):
        raise AssertionError

    def run_shard_with_inputs(self, shard, load_finished_shards):
        self.call_counts[self.initial_value, shard] += 1
        return {"x": 2 * (load_finished_shards()[-1][1]["x"] if shard[0] else np.array(self.initial_value))}

    def merge_shards(self, finished_shards):
        return int(finished_shards[-1][1]["x"])


def build_task_graph(call_counts):
    tasks = TaskList()
    leaf_tasks = [
        tasks.add_task(lambda i=i: DoublingComputation(i, call_counts), cost=1)
        for i in range(2 * MAX_ACTIVE_TASKS + 1)
    ]
    total_task = tasks.add_derived_task(lambda *results: sum(results), *leaf_tasks)
    doubling_task = tasks.add_task(
        lambda total_task: DoublingComputation(total_task, call_counts), total_task, cost=1
    )
    final_task = tasks.add_task(
        lambda x: SingleShardComputation(lambda: {"x": np.array(x + 1)}), doubling_task, cost=1
    )
    return TaskGraph(tasks, lambda results: (results(total_task), int(results(final_task)["x"])))


EXPECTED_TOTAL = 8 * sum(range(2 * MAX_ACTIVE_TASKS + 1))


@pytest.mark.parametrize("memory_limit_bytes", [0, runner.MAX_IN_MEMORY_BYTES])
def test_tasks_receive_dependency_results_and_progress_is_monotonic(memory_limit_bytes, monkeypatch):
    monkeypatch.setattr(runner, "MAX_IN_MEMORY_BYTES", memory_limit_bytes)
    call_counts, progress_values = Counter(), []
    assert runner.run_computation(build_task_graph(call_counts), 2, progress_values.append) == (
        EXPECTED_TOTAL,
        8 * EXPECTED_TOTAL + 1,
    )
    assert set(call_counts.values()) == {1}
    assert progress_values == sorted(progress_values)
    assert len(set(progress_values)) > MAX_ACTIVE_TASKS


def test_restart_before_each_shard_runs_no_shard_twice():
    call_counts, finished_shards = Counter(), []
    while shards := build_task_graph(call_counts).plan_stage(finished_shards).shards:
        assert len({shard[1] for shard in shards}) <= MAX_ACTIVE_TASKS
        finished_shards += [
            (shard, build_task_graph(call_counts).run_shard_with_inputs(shard, finished_shards.copy))
            for shard in shards
        ]
    assert build_task_graph(call_counts).merge_shards(finished_shards) == (
        EXPECTED_TOTAL,
        8 * EXPECTED_TOTAL + 1,
    )
    assert set(call_counts.values()) == {1}
