"""The backward pass: its kernels, their stages, and what a running state adds in order to be trained."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import attrs

from attnkit.dsl import Tile
from attnkit.layout import Axis
from attnkit.traits.defaults import GradientMembers, Trait
from attnkit.traits.pipeline import Stream
from attnkit.traits.request import Request
from attnkit.traits.state import Fields, Rows, Scores
from attnkit.traits.tile import PartitionConfig, TileConfig
from attnkit.traits.tiling import Tiling


@attrs.frozen(eq=False)
class Pullback:
    """Traced values with their cotangents. Whatever inputs and captured tensors they read get gradients from it."""

    outputs: Sequence[Tile] = ()
    cotangents: Sequence[Tile] = ()
    stop: Sequence[Tile] = ()
    """Values through which no gradient is to flow here."""


@attrs.frozen(kw_only=True, eq=False)
class Gradient:
    """What the gradient of one tile's weights comes to."""

    scores: Tile
    """The gradient of the scores themselves, not of their multiples of the unit. Zero where hidden."""
    fields: Fields = attrs.Factory(dict)
    """Fields that an ordered state changes for the next tile."""
    inputs: Pullback = Pullback()


@runtime_checkable
class DifferentiableState(Protocol):
    """A running state that can be trained. The online loop is never differentiated: weights are computed again."""

    @property
    def ordered(self) -> bool:
        """Whether it must see a row's tiles in turn, from the last keys to the first, as it did going forward."""

    def prepare_gradient(self, rows: Rows, saved: Fields, delta: Tile, d_lse: Tile) -> tuple[Fields, Pullback]:
        """The fields of each row for `recompute`, from `Summary.saved` and delta = Σ weight · gradient of weight."""

    def recompute(self, rows: Rows, fields: Fields, scores: Scores) -> tuple[Tile, Callable[[Tile], Gradient]]:
        """A tile's final weights, zero where hidden, and what turns their gradient into the scores'."""


@attrs.frozen(kw_only=True)
class Pass:
    """One kernel of the backward pass. Gradients are named "query", "key" and "value"."""

    keys_held: bool
    kept: frozenset[str] = frozenset()
    """Gradients of held tokens, which are summed in registers."""
    added: frozenset[str] = frozenset()
    """Gradients of streamed tokens, to which every cube adds in global memory."""
    inputs: bool = False
    """Whether it finds the gradients of the inputs that scores and weights read."""
    delta_pass: bool = False
    """Whether it only measures delta, exactly, or what the state foresees."""
    sweep: bool = False
    """Whether it is a row program's: products, then vector work, as in a forward pass."""
    light: bool = False
    """Whether such a sweep has one product, no accumulator and few other values, and so leaves registers free."""

    @property
    def needs_score_gradient(self) -> bool:
        """Whether it needs more than the weights."""
        return self.inputs or self.delta_pass or bool((self.kept | self.added) - {"value"})


@attrs.frozen(kw_only=True)
class StreamedGradient:
    """How a streamed gradient is multiplied: its left factor goes through shared memory, to be dealt out again."""

    factor: Stream
    tokens: Axis
    summed: Axis
    width: Axis
    add_buffer: Stream | None = None
    """The buffer from which a copy engine adds the result to global memory."""
    transposed: bool = False
    """Whether `project` finds it, with `width` as the rows. The held operand is in registers unless it has a stream."""
    slots: int = 2
    """Buffers for the factor. With one, the schedule must have a barrier between steps."""
    padding: tuple[int, int] = (0, 0)
    """If not zeros, the rows that its workspace has to spare, and its columns. Additions then need no bounds."""


@attrs.frozen(kw_only=True)
class GradientConfig:
    """The layouts and memory of one pass. Tensors are "query", "key", "value" and "gradient", which is dO."""

    request: Request
    work: Pass
    tile: TileConfig
    planes: int
    held: Axis
    streamed: Axis
    depths: Mapping[str, Axis] = attrs.field(hash=False)
    """Each tensor's columns, as `project` sums over them."""
    widths: Mapping[str, Axis] = attrs.field(hash=False)
    """Each tensor's columns, as `combine` leaves them."""
    streams: tuple[Stream, ...]
    """A tensor's own name is for `project`; that name plus "_across" is for `combine`, if it needs another layout."""
    streamed_gradients: Mapping[str, StreamedGradient] = attrs.field(hash=False)
    exits: Mapping[str, Stream] = attrs.field(hash=False)
    """Buffers through which kept gradients leave. Equal ones are one."""

    @property
    def own_bytes(self) -> int:
        """Shared memory beyond the streams'."""
        factors = sum(each.slots * each.factor.bytes for each in self.streamed_gradients.values())
        add_buffers = {each.add_buffer for each in self.streamed_gradients.values() if each.add_buffer}
        return factors + 16 * len(add_buffers) + sum(stream.bytes for stream in {*add_buffers, *self.exits.values()})


@runtime_checkable
class GradientAttention(Protocol, metaclass=Trait, optional=GradientMembers):
    """Divides the backward pass into kernels, and lays each out. Its tilings count held tokens as `seq_q`."""

    def passes(self, request: Request, gradients: frozenset[str], inputs: bool, ordered: bool) -> Sequence[Pass]:
        """Kernels that together find these gradients, and those of the inputs if asked."""

    def expand_config(
        self,
        request: Request,
        work: Pass,
        tile: TileConfig,
        partitions: PartitionConfig,
        tiling: Tiling,
        verbatim: frozenset[str],
        fields: int,
    ) -> GradientConfig:
        """Lay one out. The state has `fields` values for each row."""
