"""The schedule for planes that have a SIMD to themselves, and so must hide their own copies and vector work."""

from collections.abc import Mapping, Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components.schedule.prefetch import halves
from attnkit.components.schedule.runner import Runner
from attnkit.components.schedule.sequential import Sequential, wait_for
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Buffers, Job, Phase


@register("schedule", "interleaved")
@attrs.frozen(kw_only=True)
class Interleaved(Sequential):
    """`Prefetch`, with each step's other work dealt out between its matrix instructions. For AMD's chips.

    That cannot be done across a branch, so copies do not ask whether their step exists: past the end they repeat the
    last tile. Each follows a product, under which its addresses are found.
    """

    def _steps(
        self, job: Job, phases: Sequence[Phase], rings: Mapping[str, Buffers], held: Sequence[str], buffers: int
    ) -> None:
        streamed = [name for name in rings if name not in held]
        cut, early, late = halves(phases, streamed) if buffers == 1 else (0, streamed, [])
        ahead, last, zero = max(buffers - 1, 1), dsl.nonnegative(job.steps - 1), dsl.full(0, DType.int32)

        def acquire(names: Sequence[str]) -> None:
            for name in names:
                rings[name].acquire()

        def produce(names: Sequence[str], step: Tile) -> None:
            for name in names:
                rings[name].fill(job.read(name, dsl.minimum(step, last)))
                rings[name].publish()
                rings[name].prefetch(job.read(name, dsl.minimum(step + 1, last)))

        for name in streamed:
            rings[name].prefetch(job.read(name, zero))
        for first in range(ahead):
            acquire(early)
            produce(early, zero + first)
        tiles = wait_for(rings, held)
        for step in dsl.loop(job.steps):
            dsl.interleave()
            runner = Runner(phases, rings, tiles)
            runner.wait(early, newer=(ahead - 1) * len(early))
            acquire(late)
            for number, phase in enumerate(phases):
                if number == min(cut, 1):
                    produce(late, step)
                if number == cut:
                    if late:
                        runner.drain()
                    runner.wait(late)
                    acquire(early)
                runner.run(phase, step)
                if number == cut:
                    produce(early, step + ahead)
            runner.drain()
        for name in early * ahead:  # the repeats
            rings[name].wait()
            rings[name].release()
