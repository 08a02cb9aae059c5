"""Stage attention: the registers of a stage's partitions, and what one step does to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import attrs

from attnkit.dsl import Shared, Tile, Value, Variable
from attnkit.layout import Axis
from attnkit.traits.pipeline import Phase, Read, Stream
from attnkit.traits.request import Request
from attnkit.traits.state import Rows, RunningState, Scores
from attnkit.traits.tile import PartitionConfig, TileConfig
from attnkit.traits.tiling import Sizes, Tiling


@attrs.frozen(kw_only=True)
class StageConfig:
    """The layouts and memory of one stage."""

    request: Request
    tile: TileConfig
    planes: int
    queries: Axis
    keys: Axis
    head: Axis
    value: Axis
    elements_in_partition: Sizes
    query_memory: Stream | None
    """None where the stage reads the queries for itself."""
    key_memory: Stream
    value_memory: Stream
    """The same as `key_memory`, where the values are the first columns of the keys."""
    output_memory: Stream | None
    """None where the output goes straight from registers."""
    own_bytes: int = 0
    """The shared memory that the stage allocates for itself, besides."""
    pair_memory: tuple[Stream, ...] = ()
    """For the signature's `pairs`, all or none."""

    @property
    def tile_size(self) -> Sizes:
        """The elements of one tile."""
        return self.tile.size

    @property
    def plane_size(self) -> int:
        """The units of one plane."""
        return self.request.target.plane_size

    @property
    def elements_in_stage(self) -> Sizes:
        """The elements of a whole stage."""
        return attrs.evolve(self.elements_in_partition, seq_q=self.queries.size)

    @property
    def streams(self) -> tuple[Stream, ...]:
        """What stage memory must bring in, in the order of first use."""
        ordered = self.key_memory, self.query_memory, *self.pair_memory, self.value_memory
        return tuple(dict.fromkeys(each for each in ordered if each is not None))


@attrs.frozen(kw_only=True, eq=False)
class Shortcut:
    """The scores of an ordinary step, with none of the branches that others need, such as the mask's."""

    applies: Callable[[Tile], Tile]
    """`applies(step)` is a scalar."""
    scores: Callable[[Tile, Tile], Scores]
    """As `StageWork.scores`."""


@attrs.frozen(kw_only=True, eq=False)
class StageWork:
    """The mathematics that a stage applies, and the registers that it applies it to."""

    state: RunningState
    rows: Rows
    scores: Callable[[Tile, Tile], Scores]
    """`scores(products, step)` scales, modifies and masks Q·Kᵀ."""
    apply_dropout: Callable[[Tile, Tile], Tile]
    """`apply_dropout(weights, step)` applies dropout."""
    fields: Mapping[str, Variable]
    query: Variable | None
    accumulator: Variable
    receive: Callable[[Mapping[str, Shared]], None] = lambda tiles: None
    """`receive(step.tiles)` hands `scores` the tiles of `pair_memory`, if the stage has any."""
    prefetch_mask: Callable[[Tile], object] | None = None
    """`prefetch_mask(step)` starts the loads that `scores` will need. It is worth calling while the products run."""
    shortcut: Shortcut | None = None
    part_scale: Callable[[Tile], Value] | None = None
    """If it is set, each step's values are summed from zero, and added to the output times `part_scale(step)`."""
    settled: Variable | None = None
    """If it is set, the output is this plus the accumulator. Moving terms here now and then keeps long sums precise."""


@runtime_checkable
class StageAttention(Protocol):
    """Owns the partitions' registers. Keys and values have none: tile attention reads them piece by piece."""

    def expand_config(
        self, request: Request, tile: TileConfig, partitions: PartitionConfig, tiling: Tiling, verbatim: frozenset[str]
    ) -> StageConfig:
        """Lay the stage out. `tiling` is complete; `verbatim` names the tensors that no reader transforms."""

    def init_state(self, config: StageConfig, state: RunningState, rows: Rows) -> Mapping[str, Variable]:
        """The running state's registers."""

    def init_query(self, config: StageConfig) -> Variable | None:
        """The queries' registers, unless they stay in shared memory."""

    def init_scores(self, config: StageConfig) -> Variable:
        """The registers of one step's scores."""

    def init_accumulator(self, config: StageConfig) -> Variable:
        """The output's registers, zeroed."""

    def read_query(self, config: StageConfig, query: Variable, read: Read) -> None:
        """Fill the queries' registers."""

    def execute(self, config: StageConfig, work: StageWork) -> Sequence[Phase]:
        """The phases of one step."""

    def rescale(self, config: StageConfig, accumulator: Variable, factor: Tile) -> None:
        """Multiply each row of the output."""

    def write(self, config: StageConfig, output: Tile, store: Callable[[Tile, Axis, Axis], None]) -> None:
        """Hand the output to `store(tile, queries, columns)`, in a layout that suits global memory."""
