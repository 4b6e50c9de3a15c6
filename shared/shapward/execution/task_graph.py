"""A dependency graph of computations that is itself a computation.

Each stage of the graph combines the next stages of the tasks whose dependencies are complete. Tasks therefore
run concurrently, and a graph resumes like any computation. A shard is (stage index, task index, *task shard).
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from shapward.execution.computation import Computation, FinishedShards, ResultT, Shard, ShardOutput, Stage

MAX_ACTIVE_TASKS = 12
"""Maximum number of concurrent tasks. The tables of each active task occupy memory in every worker."""


@dataclass(frozen=True)
class Task:
    index: int
    factory: Callable[..., Any]
    dependencies: tuple["Task", ...] = field(repr=False)
    cost: float
    is_derived: bool = False


class TaskList(list[Task]):
    def add_task(self, factory: Callable[..., Computation[Any]], *dependencies: Task, cost: float) -> Task:
        """Add a task whose computation `factory` creates from the results of `dependencies`.

        `cost` is the task's weight in the progress fraction.
        """
        self.append(Task(len(self), factory, dependencies, cost))
        return self[-1]

    def add_derived_task(self, factory: Callable[..., Any], *dependencies: Task) -> Task:
        """Add a task without shards: each process calls `factory` on the results of `dependencies` lazily."""
        self.append(Task(len(self), factory, dependencies, 0, is_derived=True))
        return self[-1]


class SingleShardComputation(Computation[ShardOutput]):
    """A computation with one shard, which calls `compute_output`. Its result is the stored shard output."""

    def __init__(self, compute_output: Callable[[], ShardOutput]) -> None:
        self._compute_output = compute_output

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        return Stage([] if finished_shards else [()])

    def run_shard(self, shard: Shard) -> ShardOutput:
        return self._compute_output()

    def merge_shards(self, finished_shards: FinishedShards) -> ShardOutput:
        return finished_shards[0][1]


ResultGetter = Callable[[Task], Any]
_OutputsByTask = dict[int, list[tuple[Shard, ShardOutput]]]


class TaskGraph(Computation[ResultT]):
    """A computation over `tasks`. `build_result` receives a function that maps a task to its result."""

    def __init__(self, tasks: Sequence[Task], build_result: Callable[[ResultGetter], ResultT]) -> None:
        self._tasks, self._build_result = tasks, build_result
        self._cached_computations: dict[
            int, tuple[int, Computation[Any]]
        ] = {}  # (last stage used, computation)
        self._cached_results: dict[int, Any] = {}
        self._stage_index = 0
        self._lock = threading.RLock()

    def plan_stage(self, finished_shards: FinishedShards) -> Stage:
        last_stage_index, outputs_by_task = (
            finished_shards[-1][0][0] if finished_shards else -1,
            _group_outputs_by_task(finished_shards),
        )
        self._enter_stage(last_stage_index + 1)
        # A task that has finished shards, but none in the last stage, is complete.
        active_indices = sorted({shard[1] for shard, _ in finished_shards if shard[0] == last_stage_index})
        completed_indices = outputs_by_task.keys() - set(active_indices)
        stages: dict[int, Stage] = {}
        for task_index in (
            *active_indices,
            *(task.index for task in self._tasks if task.index not in outputs_by_task),
        ):
            task = self._tasks[task_index]
            if task_index not in outputs_by_task and not all(
                dependency.index in completed_indices for dependency in task.dependencies
            ):
                continue
            if task.is_derived:
                completed_indices.add(task_index)
            elif len(stages) < MAX_ACTIVE_TASKS:
                stage = self._get_computation(task, lambda: outputs_by_task).plan_stage(
                    outputs_by_task.get(task_index, [])
                )
                if stage.shards:
                    stages[task_index] = stage
                else:
                    completed_indices.add(task_index)
        completed_cost = sum(self._tasks[task_index].cost for task_index in completed_indices)
        completed_cost += sum(
            self._tasks[task_index].cost * stage.progress_fraction for task_index, stage in stages.items()
        )
        return Stage(
            [
                (last_stage_index + 1, task_index, *shard)
                for task_index, stage in stages.items()
                for shard in stage.shards
            ],
            float(completed_cost / sum(task.cost for task in self._tasks)),
        )

    def run_shard(self, shard: Shard) -> ShardOutput:
        raise TypeError("TaskGraph shards require the outputs of earlier stages. Call run_shard_with_inputs.")

    def run_shard_with_inputs(
        self, shard: Shard, load_finished_shards: Callable[[], FinishedShards]
    ) -> ShardOutput:
        self._enter_stage(shard[0])
        load_outputs = cache(lambda: _group_outputs_by_task(load_finished_shards()))
        computation = self._get_computation(self._tasks[shard[1]], load_outputs)
        return computation.run_shard_with_inputs(shard[2:], lambda: load_outputs().get(shard[1], []))

    def merge_shards(self, finished_shards: FinishedShards) -> ResultT:
        outputs_by_task = _group_outputs_by_task(finished_shards)
        return self._build_result(lambda task: self._get_result(task, lambda: outputs_by_task))

    def _enter_stage(self, stage_index: int) -> None:
        """Set `stage_index` and evict computations unused for two stages. They are recreated on demand."""
        with self._lock:
            self._stage_index = stage_index
            self._cached_computations = {
                task_index: cache_entry
                for task_index, cache_entry in self._cached_computations.items()
                if cache_entry[0] >= stage_index - 2
            }

    def _get_computation(self, task: Task, load_outputs: Callable[[], _OutputsByTask]) -> Computation[Any]:
        with self._lock:
            if task.index in self._cached_computations:
                computation = self._cached_computations[task.index][1]
            else:
                computation = task.factory(
                    *(self._get_result(dependency, load_outputs) for dependency in task.dependencies)
                )
            self._cached_computations[task.index] = self._stage_index, computation
            return computation

    def _get_result(self, task: Task, load_outputs: Callable[[], _OutputsByTask]) -> Any:
        with self._lock:
            if task.index in self._cached_results:
                return self._cached_results[task.index]
            if task.is_derived:
                result = task.factory(
                    *(self._get_result(dependency, load_outputs) for dependency in task.dependencies)
                )
            else:
                result = self._get_computation(task, load_outputs).merge_shards(
                    load_outputs().get(task.index, [])
                )
                del self._cached_computations[task.index]
            return self._cached_results.setdefault(task.index, result)


def _group_outputs_by_task(finished_shards: FinishedShards) -> _OutputsByTask:
    outputs_by_task = defaultdict(list)
    for shard, shard_output in finished_shards:
        outputs_by_task[shard[1]].append((shard[2:], shard_output))
    return outputs_by_task
