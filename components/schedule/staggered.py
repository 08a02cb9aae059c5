"""The schedule in which one half of the planes multiplies while the other half does vector work."""

import enum
from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components.schedule.runner import Runner
from attnkit.components.schedule.sequential import SelfServed, fill, wait_for
from attnkit.dsl import Tile
from attnkit.targets import DType, Feature
from attnkit.traits import Buffers, InvalidConfig, Job, Phase, Request, ScheduleConfig, StageMemory, Unavailable


class _Moment(enum.IntEnum):
    """The places in a step at which buffers can be filled. Loads into registers start at the next one."""

    TURN = 0
    BETWEEN_PRODUCTS = 1
    VECTOR_WORK = 2


@register("schedule", "staggered")
@attrs.frozen
class Staggered(SelfServed):
    """Two groups of planes, half a step apart, take turns on the matrix units. For AMD's chips.

    A turn holds one step's last product and the next step's first, and runs at raised priority. Two buffers are enough,
    since they are filled in turns. Each further one lets asynchronous copies start later and still have over a step to
    land: a third between the products, and a fourth beside the vector work, where they delay no product.
    """

    least_buffers: ClassVar[int] = 2

    def expand_config(self, request: Request, memory: StageMemory, planes: int) -> ScheduleConfig:
        if request.target.vendor != "amd":
            raise Unavailable(f"schedule: the planes of {request.target} cannot be staggered. Use Prefetch.")
        if memory.buffers < self.least_buffers:
            raise InvalidConfig("schedule: Staggered fills one buffer while it reads another. Give the memory two.")
        if planes % 2:
            raise InvalidConfig(f"schedule: Staggered needs two equal groups of planes; got {planes} planes. Use 8.")
        return ScheduleConfig(planes)

    def _steps(
        self, job: Job, phases: Sequence[Phase], rings: Mapping[str, Buffers], held: Sequence[str], buffers: int
    ) -> None:
        tiles, ahead = wait_for(rings, held), buffers - 1
        fills = _Moment.BETWEEN_PRODUCTS  # stores at the start of a turn would hold up its first reads
        if Feature.ASYNC_COPY in dsl.target().features:
            fills = _Moment(min(buffers - self.least_buffers, _Moment.VECTOR_WORK))
        deferred = [phase for phase in phases if phase.deferrable]
        current = [phase for phase in phases if not phase.deferrable]
        in_turn = 1 + max((place for place, phase in enumerate(current) if phase.reads), default=0)
        early, late = (
            [name for name in rings if name not in held and any(name in phase.reads for phase in part)]
            for part in (current, deferred)
        )
        if set(early) & set(late):
            raise InvalidConfig(
                f"schedule: Staggered defers a step's last product, but here its {late[0]} is needed earlier too. "
                "Use Prefetch."
            )
        carried: dict[str, dsl.Variable] = {}
        leads = dict.fromkeys(early, ahead) | dict.fromkeys(late, ahead - 1)

        def prefetch(names: Sequence[str], step: Tile) -> None:
            for name in names:
                rings[name].prefetch(job.read(name, dsl.minimum(step, dsl.nonnegative(job.steps - 1))))

        def copy(now: _Moment, step: Tile) -> None:
            for name in leads if now == fills else ():
                with dsl.when(leads[name] == 0 or step + leads[name] < job.steps):
                    rings[name].fill(job.read(name, step + leads[name]))
                rings[name].publish()
            for name in leads if now == min(fills + 1, _Moment.VECTOR_WORK) else ():
                prefetch([name], step + (leads[name] + 1))

        def run_deferred(runner: Runner, step: Tile) -> None:
            for phase in deferred:
                runner.run(phase, step, {name: carried[name].get() for name in phase.needs})
            runner.drain()

        def run_step(step: Tile, first: bool) -> None:
            before, runner = Runner(deferred, rings, tiles), Runner(current, rings, tiles)
            newer = (ahead - 1) * (len(early) + len(late))
            runner.wait(early, newer)
            before.wait(() if first else late, newer)
            for name in (*early, *late):
                rings[name].acquire()
            turns.take()
            copy(_Moment.TURN, step)
            if not first:
                run_deferred(before, dsl.nonnegative(step - 1))
            copy(_Moment.BETWEEN_PRODUCTS, step)
            for phase in current[:in_turn]:
                runner.run(phase, step)
            turns.give()
            copy(_Moment.VECTOR_WORK, step)
            for phase in current[in_turn:]:
                runner.run(phase, step)
            runner.drain()
            for name in (name for phase in deferred for name in phase.needs):
                result = runner.result(name)
                carried[name] = carried.get(name) or dsl.Variable(f"carried_{name}", result.dtype, *result.axes)
                carried[name].set(result)

        zero = dsl.full(0, DType.int32)
        prefetch([*early, *late], zero)
        for place in range(ahead):
            for names, number in ((early, place), (late, place - 1))[: place + 1]:
                fill(job, rings, names, zero + number, number == 0 or number < job.steps)
                prefetch(names, zero + number + 1)
        turns = dsl.Turns(dsl.plane_count() // 2)
        run_step(zero, first=True)
        for step in dsl.loop(1, job.steps):
            run_step(step, first=False)
        turns.close()
        run_deferred(Runner(deferred, rings, tiles), dsl.nonnegative(job.steps - 1))
