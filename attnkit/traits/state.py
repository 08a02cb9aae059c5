"""The running state: what a row remembers across key tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, runtime_checkable

import attrs

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.layout import Axis, Owner
from attnkit.targets import DType
from attnkit.traits.defaults import StateMembers, Trait
from attnkit.traits.hooks import Site

Fields = Mapping[str, Tile]
"""A state's contents. Each field keeps the dtype and axes that `init` gives it."""


@attrs.frozen(kw_only=True, eq=False)
class Rows:
    """The query rows that a state serves."""

    axis: Axis
    keys: Axis
    """The key axis of a tile of scores."""
    dtype: DType
    unit: Tile
    """A positive scalar. States are given scores divided by it, and can fold it into their own arithmetic."""
    coarse: bool
    """Whether the weights will be rounded to 16 bits or fewer."""
    site: Site
    ceiling: float = math.inf
    """The largest weight that an 8-bit product can take. It is finite only for a state that sets `bounds_weights`."""

    def full(self, value: dsl.Value, *, partial: bool = False) -> Tile:
        """One value for each row. A partial field has one for each unit that shares the row, as partial sums do."""
        return dsl.full(value, self.dtype, self.axis, *([self.keys.without(Owner.REGISTER)] if partial else []))


@attrs.frozen(kw_only=True, eq=False)
class Scores:
    """One tile of scores, in multiples of `Rows.unit`. Those of hidden keys may hold anything."""

    values: Tile
    hide: Callable[[Tile, float], Tile]
    """`hide(tile, fill)` puts `fill` where keys are hidden. It costs nothing on tiles that have none."""
    total: Callable[[Tile], Tile]
    """`total(tile)` is the partial sum of a tile over the visible keys."""
    site: Site | None = None
    """Their coordinates, in attention's forward pass."""
    factors: tuple[Tile, Tile] | None = None
    """If it is set, a tile and a positive number for each row, whose product is `values`. A state may ignore it."""
    hopeful: bool = False
    """Whether `observe` may assume that these scores change nothing, and leave a `doubt`. A state may ignore it."""


@attrs.frozen(kw_only=True, eq=False)
class Observation:
    """What a tile of scores does to a state."""

    state: Fields
    scores: Scores
    """What `weights` will be given."""
    correction: Tile | None = None
    """What each row of the output so far must be multiplied by."""
    changed: Tile | None = None
    """A scalar that is false if the correction can be skipped."""
    doubt: Callable[[Tile], Tile] | None = None
    """For hopeful scores: given their weights, a scalar that is true if the tile must be observed again in earnest."""


@attrs.frozen(kw_only=True, eq=False)
class Summary:
    """What is left of a state after the last key."""

    factor: Tile | None = None
    """What each row of the output must be multiplied by."""
    lse: Tile | None = None
    """The natural logarithm of the sum of the exponentials, if the state has one."""
    saved: Fields = attrs.Factory(dict)
    """One value for each row, kept for the backward pass."""
    tallies: Sequence[Tile] = ()
    """Further values for each row. The LSE's tensor has them after itself, each like one more batch."""


@runtime_checkable
class RunningState(Protocol, metaclass=Trait, optional=StateMembers):
    """Turns scores into weights, one tile at a time, from the last keys to the first."""

    @property
    def has_lse(self) -> bool:
        """Whether `finish` gives an LSE."""

    def init(self, rows: Rows) -> Fields:
        """The state of rows that have seen no key."""

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        """Take note of a tile of scores, before their weights are needed."""

    def weights(self, rows: Rows, state: Fields, scores: Scores) -> tuple[Fields, Tile]:
        """The new state, and the weight of each value row: zero where the key is hidden."""

    def merge(self, rows: Rows, near: Fields, far: Fields) -> tuple[Fields, dsl.Value, dsl.Value]:
        """The state of two runs of keys together, and the factors of their outputs. `near` has the later keys."""

    def finish(self, rows: Rows, state: Fields) -> Summary:
        """Close the state."""
