"""The result of expansion."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from attnkit import dsl
from attnkit.blueprint.blueprint import Blueprint, Implementation
from attnkit.traits import (
    Batch,
    Extent,
    GradientConfig,
    Job,
    Request,
    RunningState,
    Schedule,
    ScheduleConfig,
    StageAttention,
    StageConfig,
    StageMemory,
    StateMembers,
    Stream,
    Work,
)


@attrs.frozen(kw_only=True)
class LoopConfig:
    """What runs a kernel's main loop, whatever that computes."""

    request: Request
    memory: StageMemory
    schedule: Schedule
    schedule_config: ScheduleConfig
    batch: Batch

    def kernel(self, name: str, **options: Any) -> contextlib.AbstractContextManager[dsl.Kernel]:
        """`dsl.kernel`, with the cubes that the schedule asks for."""
        launch = self.schedule_config
        return dsl.kernel(name, self.request.target, launch.planes, resident_cubes=launch.resident_cubes, **options)

    def launch(self, extent: Extent) -> dsl.Tile:
        """Launch as many cubes as the batch order needs, and say how many."""
        dsl.launch(cubes := self.batch.cubes(extent, self.schedule_config.resident_cubes))
        return cubes

    def run(
        self, extent: Extent, streams: Sequence[Stream], planes: int, jobs_of: Callable[[Work], Iterable[Job]]
    ) -> None:
        """Trace the jobs of each piece of work that is dealt to a cube, in which `planes` planes compute."""

        def jobs() -> Iterator[Job]:
            for work in self.batch.work(extent):
                yield from jobs_of(work)

        self.schedule.run(self.request, self.memory, streams, planes, jobs)


@attrs.frozen(kw_only=True)
class Config(LoopConfig):
    """Everything that shapes a kernel, settled and hashable. `attend.emit(...).config` shows what was inferred."""

    blueprint: Blueprint
    routine: str
    implementation: Implementation
    """Complete. Forcing it gives this config again."""
    state: RunningState
    stage: StageAttention
    stage_config: StageConfig
    shared_bytes: int

    @property
    def foreseen(self) -> dict[str, str]:
        """The state's `foreseen`, unless weights are rounded to 16 bits, which would hide the gain."""
        return dict(StateMembers.of(self.state).foreseen) if self.request.dtype("weights").bytes > 2 else {}


@attrs.frozen(kw_only=True)
class PassConfig(LoopConfig):
    """Everything that shapes one kernel of the backward pass."""

    implementation: Implementation
    stage_config: GradientConfig
    shared_bytes: int
