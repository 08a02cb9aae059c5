"""The schedule in which some planes only copy and the others only compute."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import flag, whole
from attnkit.components.schedule.runner import Runner
from attnkit.components.schedule.sequential import fill, wait_for
from attnkit.dsl import Shared, Tile
from attnkit.targets import DType, Feature
from attnkit.traits import (
    BufferMembers,
    Buffers,
    InvalidConfig,
    Job,
    JobMembers,
    MemoryMembers,
    Phase,
    Request,
    ScheduleConfig,
    StageMemory,
    Stream,
    Unavailable,
)

_GROUP = 4
"""Planes trade registers in groups of this many."""


@register("schedule", "producer_consumer")
@attrs.frozen(kw_only=True)
class ProducerConsumer:
    """One plane keeps the rings full, running ahead into the next job, and gives its registers to the rest."""

    overlap: bool = attrs.field(default=True, validator=flag)
    """Defer a step's last product, so that it runs under the next step's vector work."""
    take_turns: bool = attrs.field(default=False, validator=flag)
    """Have groups of planes start their products in turn, so that one's vector work meets another's products."""
    resident_cubes: int = attrs.field(default=1, validator=whole(1, 4))
    """How many cubes share a processor, if its shared memory has room. One's start and end then hide under another."""
    has_producer: ClassVar[bool] = True

    def expand_config(self, request: Request, memory: StageMemory, planes: int) -> ScheduleConfig:
        if Feature.ROLES not in request.target.features:
            raise Unavailable(f"schedule: the planes of {request.target} cannot take different roles. Use Prefetch.")
        if memory.cooperative:
            raise InvalidConfig("schedule: a producer needs stage memory that signals. Use BulkCopy, or Prefetch.")
        if planes % _GROUP or planes > 4 * _GROUP:
            raise InvalidConfig(f"schedule: consumers come in up to 4 groups of {_GROUP} planes; got {planes} planes.")
        helpers = MemoryMembers.of(memory)
        spare = helpers.producers + helpers.relays < _GROUP
        return ScheduleConfig(planes + _GROUP, resident_cubes=self.resident_cubes, runs_side_tasks=spare)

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
        in_runs = [stream.name for stream in streams if stream.held and stream.run]
        relayed = [each for ring in rings.values() if (each := BufferMembers.of(ring).relay)]
        helpers = MemoryMembers.of(memory)
        producers, relays = helpers.producers, helpers.relays
        through_registers = any(stream.transposed or not stream.copied for stream in streams) and not relayed
        least = 88 if through_registers else 56 if producers > 1 else 32 if relayed or in_runs else 24
        consumer_registers, producer_registers = _divide_registers(request, planes, least)
        with dsl.role(0, planes, registers=consumer_registers):
            turns = dsl.Turns(_GROUP) if self.take_turns else None
            for job in jobs():
                phases, has_side_task = job.begin(), JobMembers.of(job).side_task is not None
                with dsl.when(job.steps > 0):
                    self._consume(job, phases, rings, wait_for(rings, held), turns)
                job.finish()
            if turns:
                turns.close()

        def produce(job: Job, step: Tile) -> None:
            for name in (name for name in rings if name not in in_runs):
                with dsl.when(name not in held or step == 0):
                    fill(job, rings, [name], step)

        def relay(job: Job, step: Tile) -> None:
            for each in relayed:
                each()

        def run_side_task(job: Job, step: Tile) -> None:
            if side_task := JobMembers.of(job).side_task:
                side_task(step)

        first = planes
        for count, task in (producers, produce), (relays * bool(relayed), relay), (int(has_side_task), run_side_task):
            if count:
                with dsl.role(first, count, registers=producer_registers):
                    for job in jobs():
                        # Within the loop, a compiler would keep every run's address in registers for the whole job.
                        with dsl.when(task is produce and job.steps > 0):
                            fill(job, rings, in_runs, dsl.full(0, DType.int32))
                        for step in dsl.loop(job.steps):
                            task(job, step)
            first += count

    def _consume(
        self,
        job: Job,
        phases: Sequence[Phase],
        rings: Mapping[str, Buffers],
        held: Mapping[str, Shared],
        turns: dsl.Turns | None,
    ) -> None:
        deferred = [phase for phase in phases if phase.deferrable and self.overlap]
        leading = [phase for phase in phases if phase not in deferred]
        carried: dict[str, dsl.Variable] = {}

        def run_deferred(runner: Runner, step: Tile) -> None:
            for phase in deferred:
                runner.run(phase, step, {name: carried[name].get() for name in phase.needs})

        def run_step(step: Tile, first: bool) -> None:
            runner = Runner(leading if first else phases, rings, held)
            runner.wait(leading[0].reads)
            if turns:
                turns.take()
            runner.run(leading[0], step)
            if not first:
                run_deferred(runner, dsl.nonnegative(step - 1))
            if turns:
                turns.give()
            for phase in leading[1:]:
                runner.run(phase, step)
            runner.drain()
            for name in (name for phase in deferred for name in phase.needs):
                result = runner.result(name)
                carried[name] = carried.get(name) or dsl.Variable(f"carried_{name}", result.dtype, *result.axes)
                carried[name].set(result)

        if deferred:
            run_step(dsl.full(0, DType.int32), first=True)
        for step in dsl.loop(int(bool(deferred)), job.steps):
            run_step(step, first=False)
        for name in held:
            rings[name].release()
        last = Runner(deferred, rings, held)
        run_deferred(last, dsl.nonnegative(job.steps - 1))
        last.drain()


def _divide_registers(request: Request, planes: int, least: int) -> tuple[int | None, int | None]:
    """Registers for a consumer's unit and a producer's, out of those that the launch gave the cube."""
    groups, units = planes // _GROUP, _GROUP * request.target.plane_size
    share = request.target.processor_registers // ((groups + 1) * units * dsl.resident_cubes()) // 8 * 8
    if share >= request.target.unit_registers:
        return None, None
    consumer = (share * (groups + 1) - least) // groups // 8 * 8
    return consumer, min(share * (groups + 1) - consumer * groups, share)
