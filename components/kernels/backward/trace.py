"""What the jobs of one backward kernel share."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import cast

from attnkit import dsl
from attnkit.blueprint import Config, PassConfig
from attnkit.components.kernels.backward.fused_rows import FusedRowsConfig
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.stage.gradient import PARTNERS
from attnkit.components.stage.ring import Position, SignalledSlots
from attnkit.dsl import Tile
from attnkit.layout import MemoryLayout
from attnkit.targets import DType
from attnkit.traits import (
    BatchMembers,
    DifferentiableState,
    Site,
    StateMembers,
)

_CROWDED = 192
"""Registers, of a unit's sums and its two tiles of products."""


class PassTrace:
    """The kernel's variant and layouts, and its own shared memory."""

    def __init__(
        self,
        variant: Variant,
        forward: Config,
        loop: PassConfig,
        blocks: Blocks,
        fields: Sequence[str],
        wanted: frozenset[str],
        fused_rows: FusedRowsConfig | None,
        cleared: bool,
    ) -> None:
        """dQ's sum is `cleared` if a kernel zeroes it, and not the launcher."""
        config, request = loop.stage_config, loop.request
        owns_heads = request.target.vendor == "cpu" and BatchMembers.of(loop.batch).whole_heads
        self.alone = owns_heads and config.work.keys_held and not request.deterministic
        """Whether one thread has every job that adds to a head's dQ. An exact total is kept in bins all the same."""
        self.state, self.foreseen, self.cleared = cast(DifferentiableState, forward.state), forward.foreseen, cleared
        self.variant, self.config, self.blocks = variant, config, blocks
        self.fields, self.wanted, self.fused_rows = fields, wanted, fused_rows
        prepared = variant.has_writer or request.signature.realigned
        self.gradient = "attended_gradient" if prepared else "output_gradient"
        if prepared:
            variant.sequences.declare_workspace(self.gradient)
        self.turn = Position("crossing", min((each.slots for each in config.streamed_gradients.values()), default=2))
        self.factors = {
            name: dsl.SharedBuffer(each.factor.name, each.factor.dtype, each.factor.layout, each.slots)
            for name, each in sorted(config.streamed_gradients.items())
        }
        self.add_buffers: dict[str, dsl.Shared] = {}
        self.handed: dict[str, SignalledSlots] = {}
        """Add buffers that a spare plane empties. Waiting on the copy engine costs the others a sixth of a step."""
        for name, gradient in sorted(config.streamed_gradients.items()):
            if (each := gradient.add_buffer) is None:
                continue
            if loop.schedule_config.runs_side_tasks:
                self.handed[name] = SignalledSlots(config.request, each, 1, readers=1, writers=config.planes)
            else:  # each plane sends off its own columns, which must be whole panels
                panel = math.gcd(gradient.width.plane_run, each.layout.digits[0].size)
                layout = MemoryLayout.panels(each.tokens, each.columns, panel, 16 // each.dtype.bytes)
                self.add_buffers[name] = dsl.SharedBuffer(each.name, each.dtype, layout)[0]

    def present(self, *streams: str) -> tuple[str, ...]:
        """Those of these streams that it has."""
        return tuple(name for name in streams if any(each.name == name for each in self.config.streams))

    def partner(self, name: str) -> tuple[str, ...]:
        """The stream that a gradient's product reads, if it reads one."""
        return self.present(f"{PARTNERS[name]}_across", PARTNERS[name])[:1]

    @functools.cached_property
    def exits(self) -> dict[str, dsl.SharedBuffer]:
        """The buffer through which each kept gradient leaves, unless the steps have needed that room for bins."""
        streams = dict.fromkeys(self.config.exits.values())
        if dsl.target().vendor != "cpu" and sum(each.bytes for each in streams) > dsl.shared_bytes_left():
            return {}
        buffers = {each: dsl.SharedBuffer(each.name, each.dtype, each.layout) for each in streams}
        return {name: buffers[stream] for name, stream in self.config.exits.items()}

    def needs_strips(self, site: Site) -> bool:
        """Whether a warpgroup has few registers left, and a fused step is long or dS needs more than the weights."""
        variant, config, state = self.variant, self.config, StateMembers.of(self.state)
        columns = 2 * config.streamed.registers + sum(config.widths[name].registers for name in config.work.kept)
        if config.tile.planes == 1 or config.held.registers * columns < _CROWDED or state.ordered:
            return False
        looks_up = variant.request.signature.fetches > 1 and not self.adds_tables(site)
        long_step = bool(config.work.added) and config.streamed.size > 64
        if looks_up or long_step or (not state.bounds_weights and len(self.fields) > 1):
            return True
        found, gradient = self._slope(site)
        return bool(variant.blueprint.score) and found is not None and not dsl.vanishes_with(found, gradient)

    def adds_tables(self, site: Site) -> bool:
        """Whether a warpgroup's scores are the scaled products plus lookups, whose gradient is then dS, in bfloat16."""
        request, narrow = self.variant.request, self.variant.request.dtype("weights") is DType.bfloat16
        if not (narrow and request.signature.fetches > 2 and self.config.tile.planes > 1):
            return False
        found, gradient = self._slope(site)
        return found is not None and all(map(dsl.is_same, dsl.factor(found), (gradient, self.variant.scale)))

    def _slope(self, site: Site) -> tuple[Tile | None, Tile]:
        """The gradient of the products, and that of the scores from which it follows."""
        variant, site = self.variant, site.at(q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
        products, gradient = (dsl.Variable(x, variant.dtype, *site.q_idx.axes, *site.kv_idx.axes).get() for x in "sg")
        return dsl.vjp([variant.score(site, products, checked=False)], [gradient], [products])[0], gradient
