"""The schedule in which the planes that compute also copy, ahead of need."""

from collections.abc import Mapping, Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components.schedule.runner import Runner
from attnkit.components.schedule.sequential import Sequential, fill, wait_for
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Buffers, Job, Phase


@register("schedule", "prefetch")
@attrs.frozen(kw_only=True)
class Prefetch(Sequential):
    """Copy later tiles while this one is used.

    With several buffers, a step refills the one that the last step freed, behind one barrier. With one buffer each,
    streams that are read in different halves of a step are refilled in each other's half, behind two.
    """

    def _steps(
        self, job: Job, phases: Sequence[Phase], rings: Mapping[str, Buffers], held: Sequence[str], buffers: int
    ) -> None:
        streamed = [name for name in rings if name not in held]
        cut, early, late = halves(phases, streamed) if buffers == 1 else (0, streamed, [])

        def produce(names: Sequence[str], step: Tile, exists: dsl.Value) -> None:
            fill(job, rings, names, step, exists)
            for name in names:
                rings[name].prefetch(job.read(name, dsl.minimum(step + 1, dsl.nonnegative(job.steps - 1))))

        for name in streamed:
            rings[name].prefetch(job.read(name, dsl.full(0, DType.int32)))
        ahead = max(buffers - 1, 1)
        for first in range(ahead):
            produce(early, dsl.full(first, DType.int32), first == 0 or first < job.steps)
        tiles = wait_for(rings, held)
        for step in dsl.loop(job.steps):
            runner = Runner(phases, rings, tiles)
            runner.wait(early, newer=(ahead - 1) * len(early))
            produce(late, step, True)
            for number, phase in enumerate(phases):
                if number == cut:
                    runner.drain()
                    runner.wait(late)
                    produce(early, step + ahead, step + ahead < job.steps)
                runner.run(phase, step)
            runner.drain()


def halves(phases: Sequence[Phase], streams: Sequence[str]) -> tuple[int, list[str], list[str]]:
    """The first phase before which some streams are finished with and the others untouched, and those two.

    One that follows a barrier is preferred.
    """
    for cut in sorted(range(1, len(phases)), key=lambda cut: not phases[cut - 1].synchronises):
        before, after = ({name for phase in half for name in phase.reads} for half in (phases[:cut], phases[cut:]))
        early = [name for name in streams if name in before]
        if early and not after.intersection(early):
            return cut, early, [name for name in streams if name not in early]
    return 0, [], [*streams]
