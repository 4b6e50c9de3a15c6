"""The interface between a method and its runners: a computation that is divided into shards.

A computation runs in stages. `plan_stage` receives all finished shards and returns the next stage. The shards
of a stage may run in any process, in any order and more than once. After an empty stage, `merge_shards`
builds the result. Each call depends only on the inputs, the options and the completed stages, so a library
call and a job return identical numbers for any worker count.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

Shard = tuple[int, ...]
"""The identifier of a few seconds of work. Each computation defines the meaning of the integers."""

ShardOutput = Mapping[str, NDArray[Any]]
"""Numeric arrays by name. A runner may store them on disk and load them individually."""

FinishedShards = Sequence[tuple[Shard, ShardOutput]]
"""The shards of all completed stages with their outputs, in planned order."""

ResultT = TypeVar("ResultT", covariant=True)


class Stage(NamedTuple):
    shards: Sequence[Shard]
    progress_fraction: float = 1.0
    """The estimated fraction of the total work that is complete at the end of this stage."""


class Computation(ABC, Generic[ResultT]):
    """Validated inputs and options. The constructor must defer expensive preparation until first use."""

    thread_safe: bool = True

    @abstractmethod
    def plan_stage(self, finished_shards: FinishedShards) -> Stage: ...

    @abstractmethod
    def run_shard(self, shard: Shard) -> ShardOutput: ...

    def run_shard_with_inputs(
        self, shard: Shard, load_finished_shards: Callable[[], FinishedShards]
    ) -> ShardOutput:
        """Run `shard`. Runners call this method; override it if a shard reads outputs of earlier stages."""
        return self.run_shard(shard)

    @abstractmethod
    def merge_shards(self, finished_shards: FinishedShards) -> ResultT: ...
