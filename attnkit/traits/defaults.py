"""The members that a component may leave out, and what stands for each.

They are always read through a record, as in `MemoryMembers.of(memory).relays`. A component gives them as attributes of
its own. A wrapper may instead keep a whole record in its attribute `members`, and so lose none that is added later.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Protocol, Self

import attrs

from attnkit.dsl import Tile
from attnkit.targets import MatrixInstruction
from attnkit.traits.inputs import CallSizes, Input, Shapes
from attnkit.traits.request import Request

_NONE: Any = attrs.Factory(lambda: MappingProxyType({}))


@attrs.frozen(kw_only=True)
class Members:
    """A trait's optional members."""

    @classmethod
    def of(cls, component: object) -> Self:
        """Those of a component. One that is absent or None has its default."""
        if isinstance(whole := getattr(component, "members", None), cls):
            return whole
        given = {name: getattr(component, name, None) for name in attrs.fields_dict(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})


class Trait(type(Protocol)):  # type: ignore[misc]
    """Makes a record's fields members of a Protocol, which neither `isinstance` nor a type checker insists on."""

    def __new__(cls, name: str, bases: Any, body: dict[str, Any], optional: type[Members] = Members) -> Any:
        required = [each for base in bases if isinstance(base, Trait) for each in base._required]
        required += [each for each in body if not each.startswith("_")]
        defaults = attrs.asdict(optional(), recurse=False)
        return super().__new__(cls, name, bases, {**defaults, **body, "_required": required})

    def __instancecheck__(cls, component: object) -> bool:
        if not cls._is_protocol:
            return bool(super().__instancecheck__(component))
        return all(hasattr(component, name) for name in cls._required)


@attrs.frozen(kw_only=True)
class HookMembers(Members):
    """The optional members of a score, a mask, a reader or a writer. Read them with `of`."""

    inputs: Mapping[str, Input] = _NONE
    """Describes or renames run-time inputs, by the parameters that take them. A `**` takes them all."""
    input_shapes: Callable[[CallSizes], Shapes] | None = None
    """The shapes of the inputs that do not just broadcast to their `Input.dims`. Every call is checked against them."""
    block: tuple[int, int] | None = None
    """The queries and keys of the blocks over which a mask is constant."""
    verbatim: bool = False
    """Whether a reader or a writer changes nothing, so that a copy engine can do its work."""
    least_columns: int = 0
    """The narrowest head that a reader can serve."""
    columns_per_element: int = 1
    """How many columns a reader finds in one stored element."""
    gain_block: tuple[int | None, int | None] | None = None
    """If a reader only multiplies what it loads: how many neighbouring tokens and how many columns share a factor, each
    None for all. Matrix instructions can then multiply 8-bit codes as they are stored."""
    rounds_to: str | None = None
    """The 8-bit format to which a kernel rounds the queries that a reader gives, if it can then multiply codes."""

    @classmethod
    def of(cls, component: object) -> Self:
        """No hook at all is verbatim. A torch module may have layers called `inputs` or `block`, which say nothing."""
        found = cls(verbatim=True) if component is None else super().of(component)
        return attrs.evolve(
            found,
            inputs=found.inputs if isinstance(found.inputs, Mapping) else {},
            block=found.block if isinstance(found.block, tuple) else None,
            gain_block=(None, None) if found.verbatim else found.gain_block,
        )


@attrs.frozen(kw_only=True)
class StateMembers(Members):
    """The optional members of a `RunningState`. Read them with `of`."""

    inputs: Mapping[str, Input] = _NONE
    """Its run-time inputs, which it finds in `rows.site.inputs`."""
    input_shapes: Callable[[CallSizes], Shapes] | None = None
    """As for a score."""
    ordered: bool = True
    """Whether it must meet a row's keys from the last to the first."""
    scans: bool = False
    """Whether it takes running sums along a tile. Those need registers, so routines give it shorter steps."""
    foreseen: Mapping[str, str] = _NONE
    """Maps new names to fields that an ordered state carries. Where `recompute` is given a field of such a name, it is
    exactly what the carried one will be after the row's last tile."""
    bounds_weights: bool = False
    """Whether it keeps its weights under `Rows.ceiling` and 2¹⁵, with a row's largest not far below 1. Any other
    state's are scaled into range before they are rounded to float16."""
    row_program: Callable[[Tile, Any], tuple[Tile, Tile | None]] | None = None
    """`row_program(score, row)` gives its weights, and its LSE if it has one, in terms of a `Row`'s reductions.
    Statistics, several products, `torch.func` and further derivatives need it."""
    tallies: int = 0
    """How many numbers for each row it gives in `Summary.tallies`."""
    with_sinks: Callable[[str], Any] | None = None
    """Gives the same state with sinks from the input of this name, or None if it has sinks already."""
    suspend: Callable[..., None] | None = None
    """For rows that meet further keys in a later call. `suspend(variant, site, fields, delta)` stores the fields as
    the backward pass's last tile left them, and these keys' share of delta if that is being measured."""


@attrs.frozen(kw_only=True)
class TileMembers(Members):
    """The optional members of a `TileAttention`. Read them with `of`."""

    matrix_instruction: Callable[[Request], MatrixInstruction] | None = None
    """Gives the instruction of its first product, or raises `Unavailable`. Routines are chosen by it."""


@attrs.frozen(kw_only=True)
class PartitionerMembers(Members):
    """The optional members of a `Partitioner`. Read them with `of`."""

    without_planes: Callable[[], Any] | None = None
    """Gives the same partitioner with no count of planes, for the backward pass and the tuner to choose their own."""


@attrs.frozen(kw_only=True)
class GradientMembers(Members):
    """The optional members of a `GradientAttention`. Read them with `of`."""

    chores: bool = False
    """Whether a fused kernel's jobs should also prepare later heads' rows and round earlier heads' dQ."""


@attrs.frozen(kw_only=True)
class MemoryMembers(Members):
    """The optional members of a `StageMemory`. Read them with `of`."""

    producers: int = 1
    """How many planes fill its rings, if it is not cooperative."""
    relays: int = 0
    """How many further planes call the `relay` of its rings."""
    least_run: int | None = None
    """If it is not cooperative, the fewest adjacent tokens that it can copy. It then follows each stream's `run`, so
    that a tile can hold several heads. Above 1, tiles of paged keys start where a piece of a page does."""


@attrs.frozen(kw_only=True)
class BufferMembers(Members):
    """The optional members of a ring's `Buffers`. Read them with `of`."""

    relay: Callable[[], None] | None = None
    """Moves one tile on, from where it landed to where it is read. It must be called once a step."""


@attrs.frozen(kw_only=True)
class JobMembers(Members):
    """The optional members of a `Job`. Read them with `of`."""

    side_task: Callable[[Tile], None] | None = None
    """What a spare plane does for each step, under a schedule that `runs_side_tasks`."""


@attrs.frozen(kw_only=True)
class ScheduleMembers(Members):
    """The optional members of a `Schedule`. Read them with `of`."""

    has_producer: bool = False
    """Whether some planes only copy, so that it needs stage memory that is not cooperative."""
    least_buffers: int = 1
    """The buffers that it needs for each stream."""


@attrs.frozen(kw_only=True)
class BatchMembers(Members):
    """The optional members of a `Batch`. Read them with `of`."""

    starts_in_order: bool = False
    """Whether each cube has one piece of work, and cubes count through the heads, so that a job may wait for those of
    earlier heads."""
    whole_heads: bool = False
    """Whether one cube does all the tiles of a head, and so can add to its sums without atomics."""
