"""The schedule that overlaps nothing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import whole
from attnkit.components.schedule.runner import Runner
from attnkit.dsl import Shared, Tile
from attnkit.targets import DType
from attnkit.traits import (
    Buffers,
    InvalidConfig,
    Job,
    MemoryMembers,
    Phase,
    Request,
    ScheduleConfig,
    StageMemory,
    Stream,
)


class SelfServed:
    """A schedule whose computing planes fill their own buffers. They differ in the order of a job's steps."""

    _steps: Callable[[Job, Sequence[Phase], Mapping[str, Buffers], Sequence[str], int], None]

    def run(
        self,
        request: Request,
        memory: StageMemory,
        streams: Sequence[Stream],
        planes: int,
        jobs: Callable[[], Iterator[Job]],
    ) -> None:
        rings = {stream.name: memory.ring(request, stream, planes) for stream in streams}
        held = [stream.name for stream in streams if stream.held]
        for job in jobs():
            phases = job.begin()
            with dsl.when(job.steps > 0):
                fill(job, rings, held, dsl.full(0, DType.int32))
                self._steps(job, phases, rings, held, memory.buffers)
                for name in held:
                    rings[name].release()
            job.finish()


@register("schedule", "sequential")
@attrs.frozen(kw_only=True)
class Sequential(SelfServed):
    """Fill, wait, compute, repeat. Right for the CPU, whose caches prefetch for it."""

    resident_cubes: int = attrs.field(default=1, validator=whole(1, 16))
    """How many cubes should share a compute unit. More hide each other's waits, and get fewer registers."""

    def expand_config(self, request: Request, memory: StageMemory, planes: int) -> ScheduleConfig:
        helpers = MemoryMembers.of(memory)
        if helpers.producers + helpers.relays > 1:
            raise InvalidConfig("schedule: this stage memory is filled by a group of producers. Use ProducerConsumer.")
        return ScheduleConfig(planes, self.resident_cubes)

    def _steps(
        self, job: Job, phases: Sequence[Phase], rings: Mapping[str, Buffers], held: Sequence[str], buffers: int
    ) -> None:
        tiles = wait_for(rings, held)
        streamed = [name for name in rings if name not in held]
        for step in dsl.loop(job.steps):
            runner = Runner(phases, rings, tiles)
            fill(job, rings, streamed, step)
            runner.wait(streamed)
            for phase in phases:
                runner.run(phase, step)
            runner.drain()


def fill(job: Job, rings: Mapping[str, Buffers], names: Sequence[str], step: Tile, exists: dsl.Value = True) -> None:
    """Start a step's tiles of these streams, if the step exists."""
    for name in names:
        rings[name].acquire()
    for name in names:
        with dsl.when(exists):
            rings[name].fill(job.read(name, step))
        rings[name].publish()


def wait_for(rings: Mapping[str, Buffers], names: Iterable[str]) -> dict[str, Shared]:
    """These streams' oldest tiles."""
    return {name: rings[name].wait() for name in names}
