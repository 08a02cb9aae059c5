"""Stage memory and schedules. Neither knows any attention: they see streams of tiles, and phases that use them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import attrs

from attnkit.dsl import Shared, Tile
from attnkit.layout import MemoryLayout
from attnkit.targets import DType
from attnkit.traits.defaults import BufferMembers, JobMembers, MemoryMembers, ScheduleMembers, Trait
from attnkit.traits.request import Request

Read = Callable[..., Tile]
"""`read(tokens, columns)` traces the reading of one tile, laid out over those axes.

Where keys are paged or a stream has a `run`, a third argument skips that many tokens, to read a tile piece by piece.
"""


@attrs.frozen(kw_only=True)
class Stream:
    """A sequence of tiles that passes through shared memory."""

    name: str
    dtype: DType
    tokens: tuple[str, int]
    """The name and the size of a tile's token axis. `columns` is likewise."""
    columns: tuple[str, int]
    layout: MemoryLayout
    """How a tile must lie in its buffer."""
    held: bool = False
    """Whether one tile serves every step of a job."""
    verbatim: bool = True
    """Whether tiles are the tensor's own bytes, so that a copy engine can move them."""
    run: int | None = None
    """If it is set, only runs of so many tokens are adjacent in the tensor, as where a tile has several heads."""

    @property
    def transposed(self) -> bool:
        """Whether tokens, and not columns, lie side by side."""
        return self.layout.digits[0].axis == self.tokens[0]

    @property
    def bytes(self) -> int:
        """The shared memory of one tile."""
        return self.layout.elements * (6 if self.layout.split else self.dtype.bytes)

    @property
    def copied(self) -> bool:
        """Whether its bytes also stay as they are in the buffer."""
        return self.verbatim and not self.layout.split


class Buffers(Protocol, metaclass=Trait, optional=BufferMembers):
    """A stream's buffers. Tiles come out in the order in which they went in."""

    def prefetch(self, read: Read) -> None:
        """Start, if that helps, on the tile that the next `fill` will be given. It needs no free buffer."""

    def acquire(self) -> None:
        """Wait until the next buffer is free."""

    def fill(self, read: Read) -> None:
        """Start writing a tile into that buffer."""

    def publish(self) -> None:
        """Close the fill. It is called even where a branch skipped the fill."""

    def wait(self, newer: int = 0) -> Shared:
        """The oldest tile, once it has landed. The `newer` fills that any ring has published since may lag."""

    def release(self) -> None:
        """Give that tile's buffer back."""


@runtime_checkable
class StageMemory(Protocol, metaclass=Trait, optional=MemoryMembers):
    """A way to move tiles into shared memory: a blueprint's `memory`. It makes a ring of `Buffers` for each stream."""

    @property
    def buffers(self) -> int:
        """The buffers of each stream that is not held."""

    @property
    def cooperative(self) -> bool:
        """Whether a ring's readers must also fill it. If not, its `producers` do."""

    def expand_config(self, request: Request, streams: Sequence[Stream]) -> int:
        """The bytes of shared memory that these streams need."""

    def ring(self, request: Request, stream: Stream, readers: int) -> Buffers:
        """Allocate a stream's ring, which `readers` planes read."""


@attrs.frozen(eq=False)
class Step:
    """What a schedule gives a phase, for the step that `index` counts within its job."""

    index: Tile
    tiles: Mapping[str, Shared]
    """The tile of each stream that it reads."""
    results: Mapping[str, Any]
    """The result of each phase that it needs; a pending product has been waited for."""


@attrs.frozen(eq=False)
class Phase:
    """A part of one step. Phases are listed in an order that works."""

    name: str
    run: Callable[[Step], Any]
    """Traces the phase, and gives its result: a `dsl.Pending` if that is a product."""
    needs: tuple[str, ...] = ()
    """The phases of the same step whose results it takes."""
    reads: tuple[str, ...] = ()
    """The streams whose tiles it takes."""
    updates: tuple[str, ...] = ()
    """Accumulators, by any name: it waits for products that are still updating them."""
    deferrable: bool = False
    """Whether it may run during the next step. What it needs must then be plain tiles."""
    synchronises: bool = False
    """Whether it ends with a barrier, which a schedule may use as its own."""


class Job(Protocol, metaclass=Trait, optional=JobMembers):
    """One piece of a cube's work: a loop of steps over streams."""

    @property
    def steps(self) -> Tile:
        """How many; perhaps none."""

    def read(self, stream: str, step: Tile) -> Read:
        """How to read a step's tile."""

    def begin(self) -> Sequence[Phase]:
        """Trace the prologue, and give the phases of a step."""

    def finish(self) -> None:
        """Trace the epilogue."""


@attrs.frozen
class ScheduleConfig:
    """What a schedule asks of the launch."""

    planes: int
    """In a cube, any that only copy included."""
    resident_cubes: int = 1
    """How many cubes should fit on a processor together."""
    runs_side_tasks: bool = False
    """Whether a spare plane calls a job's `side_task` for every step."""


@runtime_checkable
class Schedule(Protocol, metaclass=Trait, optional=ScheduleMembers):
    """The order and overlap of copies and phases: a blueprint's `schedule`. It traces a kernel's main loop."""

    def expand_config(self, request: Request, memory: StageMemory, planes: int) -> ScheduleConfig:
        """Plan a cube in which `planes` planes compute."""

    def run(
        self,
        request: Request,
        memory: StageMemory,
        streams: Sequence[Stream],
        planes: int,
        jobs: Callable[[], Iterator[Job]],
    ) -> None:
        """Trace the cube's jobs. Each role calls `jobs` for itself."""
