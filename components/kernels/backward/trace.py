"""What the jobs of one backward kernel share."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from attnkit import dsl
from attnkit.components.kernels.backward.fused_rows import FusedRowsConfig
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.stage.ring import Position, SignalledSlots
from attnkit.traits import (
    GradientConfig,
)


class PassTrace:
    """The kernel's variant and layouts, and its own shared memory."""

    def __init__(
        self,
        variant: Variant,
        state: Any,
        foreseen: Mapping[str, str],
        config: GradientConfig,
        blocks: Blocks,
        fields: Sequence[str],
        wanted: frozenset[str],
        side_tasks: bool,
        fused_rows: FusedRowsConfig | None,
        alone: bool,
        cleared: bool,
    ) -> None:
        """`side_tasks` says whether the schedule runs those, and `alone` whether one thread has every job that adds to
        a head's dQ. That is `cleared` if a kernel zeroes it, and not the launcher."""
        self.alone, self.cleared, self.foreseen = alone, cleared, foreseen
        self.variant, self.state, self.config, self.blocks = variant, state, config, blocks
        self.fields, self.wanted, self.fused_rows = fields, wanted, fused_rows
        self.gradient = "attended_gradient" if variant.has_writer else "output_gradient"
        declare = variant.sequences.declare_workspace if variant.has_writer else variant.sequences.declare
        declare(self.gradient, variant.columns("output"))
        self.turn = Position("crossing", min((each.slots for each in config.streamed_gradients.values()), default=2))
        self.factors = {
            name: dsl.SharedBuffer(each.factor.name, each.factor.dtype, each.factor.layout, each.slots)
            for name, each in sorted(config.streamed_gradients.items())
        }
        add_buffers = {
            name: each.add_buffer
            for name, each in sorted(config.streamed_gradients.items())
            if each.add_buffer is not None
        }
        self.add_buffers: dict[str, dsl.Shared] = {}
        self.handed: dict[str, SignalledSlots] = {}
        """Add buffers that a spare plane empties. Waiting on the copy engine costs the others a sixth of a step."""
        for name, each in add_buffers.items():
            if side_tasks:
                self.handed[name] = SignalledSlots(config.request, each, 1, readers=1, writers=config.planes)
            else:
                self.add_buffers[name] = dsl.SharedBuffer(each.name, each.dtype, each.layout)[0]

    @functools.cached_property
    def exits(self) -> dict[str, dsl.SharedBuffer]:
        """The buffer through which each kept gradient leaves, unless the steps have needed that room for bins."""
        streams = dict.fromkeys(self.config.exits.values())
        if dsl.target().vendor != "cpu" and sum(each.bytes for each in streams) > dsl.shared_bytes_left():
            return {}
        buffers = {each: dsl.SharedBuffer(each.name, each.dtype, each.layout) for each in streams}
        return {name: buffers[stream] for name, stream in self.config.exits.items()}
