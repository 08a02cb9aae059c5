"""The gradients of streamed tokens. Their factors cross shared memory, and every cube adds to their totals."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from attnkit import dsl
from attnkit.components.kernels.backward.rows import summed
from attnkit.components.kernels.backward.sums import GradientSums
from attnkit.components.kernels.backward.trace import PassTrace
from attnkit.components.kernels.common.totals import Total
from attnkit.components.kernels.masks.walk import Walk
from attnkit.components.readers.sequences import side_of
from attnkit.components.stage.gradient import PARTNERS
from attnkit.dsl import Pending, Tile, Variable
from attnkit.layout import Axis, register
from attnkit.traits import (
    Read,
    Site,
    StateMembers,
    Step,
)


class AddedGradients:
    """One job's. Each step calls `share`, and then `multiply` and `add` for each gradient."""

    def __init__(self, trace: PassTrace, walk: Walk) -> None:
        self._trace, self._variant, self._config, self._walk = trace, trace.variant, trace.config, walk
        self._skips_zeros = StateMembers.of(trace.state).ordered and not trace.add_buffers
        self._partners: dict[str, Variable] = {}

    def hold_partners(self, read: Callable[[str], Read]) -> None:
        """Read the held operands that have no stream into registers."""
        for name, layout in self._config.streamed_gradients.items():
            if not self._trace.partner(name):
                tensor, dtype = PARTNERS[name], self._config.request.dtype("key")
                self._partners[name] = Variable(f"{tensor}_across", dtype, layout.width, layout.summed)
                self._partners[name].set(read(tensor)(layout.summed, layout.width))

    def share(self, step: Step) -> None:
        self._slot = self._trace.turn.slot
        self._trace.turn.advance()
        for name, buffer in self._trace.factors.items():
            buffer[self._slot].store(step.results["differentiate"][name])
        dsl.barrier()

    def multiply(self, name: str, step: Step) -> Pending:
        config, layout = self._config, self._config.streamed_gradients[name]
        into = Variable(f"d_{name}", config.request.dtype("accumulator"), layout.tokens, layout.width)
        factor, streams = self._trace.factors[name][self._slot], self._trace.partner(name)
        if layout.transposed:
            partner = step.tiles[streams[0]] if streams else self._partners[name].get()
            return config.tile.project(into, partner, factor, layout.summed)
        return config.tile.combine(into, factor, step.tiles[streams[0]], layout.summed, accumulate=False)

    def add(self, sums: GradientSums, name: str, step: Step) -> None:
        (site, index), layout = step.results["locate"], self._config.streamed_gradients[name]
        site, token = self._walk.streamed(site, index, layout.tokens)
        # Rows past a packed sequence's end are the next one's, and get zeros.
        own = self._variant.sequences.holds(side_of(name), site.b, token)
        value = dsl.where(own, sums.unscaled(name, step.results[f"combine_{name}"]), 0)
        if ring := self._trace.handed.get(name):
            ring.acquire()
            ring.memory[0].store(value)
            ring.full.arrive(0)
            ring.head.advance()
        else:
            # An ordered state may leave nothing for far keys, and adding takes longer than looking.
            with dsl.when(dsl.any_in_plane(value != 0)) if self._skips_zeros else contextlib.nullcontext():
                self._add_to_total(name, site, token, layout.width, value, self._trace.add_buffers.get(name))

    def empty_buffers(self, site: Site, index: Tile) -> None:
        """What a spare plane does with the products that one step of the walk has handed it."""
        for name, ring in self._trace.handed.items():
            tokens, width = (Axis(axis, [register(size)]) for axis, size in (ring.stream.tokens, ring.stream.columns))
            token, tile = self._walk.first(index) + dsl.iota(tokens), ring.wait()
            self._add_to_total(name, site, token, width, tile.load(tokens, width), tile)
            ring.release()

    def _add_to_total(
        self, name: str, site: Site, token: Tile, width: Axis, value: Tile, via: dsl.Shared | None
    ) -> None:
        head = site.h if name == "query" else site.h // self._variant.sequences.group
        outer, row = self._variant.sequences.place(side_of(name), site.b, token)
        padding = self._config.streamed_gradients[name].padding
        total = Total(summed(self._variant, name, zeroed=not self._trace.cleared, padding=padding))
        at = outer, head, row, dsl.iota(width)
        if self._trace.alone:
            total.add_alone(value, at, (2, 3))
        else:
            total.add(value, at, () if any(padding) else (2, 3), via=via)
