"""A root's search, in one kernel: a tile of rows meets its keys again and again, until all of them have converged."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

from attnkit import dsl
from attnkit.components.kernels.sweep.job import Hide, SweepJob, SweepTrace
from attnkit.components.stage.ring import Position
from attnkit.dsl import Tile, Variable
from attnkit.dsl.pairs import Node, Replay, Search
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, plane, register
from attnkit.targets import DType
from attnkit.traits import Job, Phase, ScheduleMembers, Site, Step, Work

_SKETCHED_STEPS = 8
"""The most that are spent on a first guess."""


class Seeker:
    """What the searches of one kernel share: the means by which all planes agree whether to go on."""

    def __init__(self, trace: SweepTrace, search: Search) -> None:
        self._trace, self._search, layout = trace, search, trace.layout
        self._planes, self._turn = layout.planes, Position("vote", 2)
        self._votes = dsl.SharedBuffer("votes", DType.int32, MemoryLayout((MemoryDigit("voter", self._planes, 1),)), 2)
        has_producer = ScheduleMembers.of(layout.schedule).has_producer and layout.distinct
        self._cast = dsl.Signal("votes_cast", 2, arrivals=self._planes) if has_producer else None

    def jobs(self, work: Work) -> Iterator[Job]:
        job = _SearchJob(self._trace, work, self._search)
        going = Variable.of("going", True)
        yield from job.sketch()
        for _ in dsl.loop(self._search.root.steps):
            with dsl.when(going.get()):
                yield from job.step()
                going.set(wanted := job.advance() if job.computes else False)
                if job.computes or self._cast:
                    with dsl.when(job.steps > 0):  # a job with no steps keeps no planes together, and need not
                        going.set(self._vote(wanted if job.computes else None))
        if job.computes:
            job.keep()

    def _vote(self, wanted: dsl.Value | None) -> Tile:
        """Whether any plane wants. A producer only listens. It cannot fall behind, as the next job waits for it."""
        slot, lap = self._turn.slot, self._turn.lap
        self._turn.advance()
        if wanted is not None:
            self._votes[slot].store(dsl.full(wanted, DType.int32, Axis("voter", [plane(self._planes)])))
        if self._cast is None:
            dsl.barrier()
        else:
            if wanted is not None:
                self._cast.arrive(slot, stored=True)
            self._cast.wait(slot, lap)
        votes = self._votes[slot].load(Axis("voter", [register(self._planes)]))
        if wanted is None:
            dsl.barrier()
        return dsl.any_in_plane(votes != 0)


class _SearchJob(SweepJob):
    """It is run once for each pass over the keys. The root finder's cells stay in registers."""

    def __init__(self, trace: SweepTrace, work: Work, search: Search) -> None:
        super().__init__(trace, work)
        self._search, self._root, self.computes = search, search.root, False
        self._highest: Variable | None = None
        if not self._sweep.reduced:
            self.steps = dsl.full(0, DType.int32)
        self._hold()
        self._cells = {cell: Variable("cell", cell.dtype, self._layout.held) for cell in self._root.start}
        self._set(self._root.start, self._replay())

    def _replay(self) -> Replay:
        return self._trace.places.replay(self._rows, known=self._known)

    def _recall(self) -> None:
        self._known = {cell: variable.get() for cell, variable in self._cells.items()}

    def _set(self, values: Mapping[Node, Node], replay: Replay) -> None:
        for cell, value in {cell: replay(value) for cell, value in values.items()}.items():
            self._cells[cell].set(value)

    def sketch(self) -> Iterator[Job]:
        """Where only high values count, start from the root of a few: the highest at each place of a step's tile."""
        layout, value, leaf = self._layout, self._search.thresholded, self._search.leaf
        if value is None:
            return
        self._recall()
        self._highest = highest = Variable.of("highest", dsl.full(-math.inf, value.dtype, layout.held, layout.streamed))
        yield self
        self._highest = None
        if not self.computes:
            return
        going = Variable.of("going", True)
        for _ in dsl.loop(_SKETCHED_STEPS):
            with dsl.when(going.get()):
                self._recall()
                replay = self._trace.places.replay(self._rows, known={**self._known, value: highest.get()})
                for each, addend in self._sweep.reduced.items():
                    self._known[each] = dsl.reduce_sum(replay(addend.value), layout.streamed)
                going.set(self.advance())
        self._recall()
        guess = self._known[leaf]
        self._set(self._root.start, self._replay())
        self._cells[leaf].set(dsl.where(guess == guess, guess, self._cells[leaf].get()))

    def step(self) -> Iterator[Job]:
        """Find the function's reductions at the trial values."""
        self._recall()
        for sweep in self._search.rounds:
            self._sweep = sweep
            yield self

    def advance(self) -> Tile:
        """Move to the next trial values, and say whether any of this plane's rows has yet to converge."""
        self._set(self._root.step, self._replay())
        self._recall()
        return dsl.any_in_plane(~self._replay()(self._root.done) & (self._tokens < self._walk.bottom))

    def keep(self) -> None:
        self._trace.places.keep(self._rows, {x: self._cells[x].get() for x in (self._search.leaf, self._root.end)})

    def begin(self) -> Sequence[Phase]:
        self.computes = True
        return super().begin()

    def _add(self, site: Site, replay: Replay, hide: Hide, step: Step) -> dict[object, list[Tile]]:
        if self._highest is None:
            return super()._add(site, replay, hide, step)
        assert self._search.thresholded is not None
        self._highest.set(dsl.maximum(self._highest.get(), hide(replay(self._search.thresholded), -math.inf)))
        return {}

    def finish(self) -> None:
        self._known |= self._reduced()[1]
