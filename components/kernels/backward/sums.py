"""The sums of a backward job, and what keeps them accurate: scales in float16, and settling in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from attnkit import dsl
from attnkit.components.state.sums import settle, settled_part
from attnkit.components.state.weight_range import FIRST_SCALE, fitted, needs_scaling, outgrown
from attnkit.dsl import Tile, Variable
from attnkit.traits import GradientConfig

_FACTORS = {"value": "weights", "query": "d_scores", "key": "d_scores"}
"""The left factor of each gradient's product."""


class GradientSums:
    """`accumulators` has those of the kept gradients."""

    def __init__(self, config: GradientConfig, state: object) -> None:
        self._config, request, work = config, config.request, config.work
        wide = request.dtype("accumulator")
        self.accumulators = {
            name: Variable.of(f"d_{name}", dsl.full(0, wide, config.held, config.widths[name]))
            for name in sorted(work.kept)
        }
        self._settled = {
            name: part for name, each in self.accumulators.items() if (part := settled_part(request, each))
        }
        self._scales: dict[str, Variable] = {}
        for factor in sorted({_FACTORS[name] for name in work.kept | work.added if needs_scaling(state, request)}):
            # An added gradient is summed over the held tokens, so they must all have one scale.
            axes = [] if any(_FACTORS[name] == factor for name in work.added) else [config.held]
            self._scales[factor] = Variable.of(f"scale_of_{factor}", dsl.full(FIRST_SCALE, wide, *axes))

    def rounded(
        self, factors: Mapping[str, Tile], step: Tile, hide: Callable[[Tile, float], Tile] | None
    ) -> dict[str, Tile]:
        """Make the sums ready for a step's "weights" and "d_scores". Gives each gradient's factor, as it multiplies.

        `hide` is for factors that have yet to be masked.
        """
        config = self._config
        for name, part in self._settled.items():
            settle(part, self.accumulators[name], step, config.streamed.size, chained=config.tile.planes > 1)
        tiles = {factor: tile.broadcast(config.held, config.streamed) for factor, tile in factors.items()}
        for factor, scale in self._scales.items():
            self._fit(factor, tiles[factor])
            tiles[factor] = tiles[factor] * scale.get()
        tiles = {factor: tile.to(config.request.dtype("weights")) for factor, tile in tiles.items()}
        tiles = {factor: hide(tile, 0) if hide else tile for factor, tile in tiles.items()}
        return {name: tiles[factor] for name, factor in _FACTORS.items() if factor in tiles}

    def _fit(self, factor: str, tile: Tile) -> None:
        scale, held, streamed = self._scales[factor], self._config.held, self._config.streamed
        largest = dsl.reduce_max(abs(tile), streamed, partial=bool(scale.axes))
        if not scale.axes:  # one token's infinity must not take the others' precision
            largest = dsl.reduce_max(dsl.where(largest < math.inf, largest, 0), held)
        old = scale.get()
        with dsl.when(outgrown(old, largest), rare=True):
            scale.set(fitted(old, dsl.reduce_max(largest, streamed) if scale.axes else largest))
            for name, each in [*self.accumulators.items(), *self._settled.items()]:
                if _FACTORS[name] == factor:
                    each.set(each.get() * (scale.get() / old))

    def unscaled(self, name: str, product: Tile) -> Tile:
        """A product of the latest factors, without their scale."""
        scale = self._scales.get(_FACTORS[name])
        return product * (1 / scale.get()) if scale else product

    def total(self, name: str) -> Tile:
        """A kept gradient, after the last step."""
        total = self.accumulators[name].get()
        return self.unscaled(name, total + self._settled[name].get() if name in self._settled else total)
