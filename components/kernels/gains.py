"""Applies the scales that quantised tensors leave out of the matrix products."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import attrs

from attnkit import dsl
from attnkit.components.kernels.variant import Variant
from attnkit.dsl import Tile, Variable
from attnkit.traits import Fields, Observation, Rows, RunningState, Scores, Site, StageWork, gain_block

_COARSE_KEYS = 512
"""A coarse instruction sums this many keys before float32 takes over. It then loses at most 2⁻⁹ of their sum."""
_Scoring = Callable[[Tile, Tile], Scores]


class Gains:
    """The scales of one job. `variant` has in its own scale those that are one number for the whole job."""

    def __init__(self, variant: Variant, site: Site) -> None:
        self.variant, self._site = variant, site
        self._joint: Tile | None = None
        blocks = {role: gain_block(getattr(variant.blueprint, f"{role}_reader")) for role in ("query", "key", "value")}
        self._by_token = {role for role, block in blocks.items() if block and block[0] and variant.request.coded(role)}
        if variant.request.coded("key") and not self._by_token & {"query", "key"}:
            self._joint = variant.scale * variant.gain("query", site) * variant.gain("key", site)
            self.variant = copy.copy(variant)
            self.variant.scale = _foldable(self._joint)

    def of_products(self, rows: Site, keys: Callable[[Tile], Tile], score: _Scoring) -> _Scoring:
        """`score(products, step)`, for products that still lack their scales. `keys(step)` gives a step's tokens."""
        variant, joint = self.variant, self._joint
        if not variant.request.coded("key"):
            gain = variant.gain("key", self._site)
            # `watch` keeps a gain of unknown sign out of the scale, which states fold.
            return score if dsl.known(gain) == 1 else lambda products, step: score(dsl.watch(products * gain), step)
        if joint is not None:
            return lambda products, step: score(_with_rest(products.to(variant.dtype), joint, variant.scale), step)
        of_rows = variant.gain("query", rows, rows.q_idx)

        def by_blocks(products: Tile, step: Tile) -> Scores:
            products = Variable.of("products", products.to(variant.dtype)).get()
            of_keys = dsl.as_tile(variant.gain("key", self._site, keys(step)))
            if of_keys.axes:
                return score(dsl.watch(products * of_rows * of_keys), step)
            gain = (of_keys * of_rows).broadcast(*rows.q_idx.axes)
            if variant.blueprint.score or not variant.request.signature.positive_scale:
                return score(dsl.watch(products * gain), step)
            positive = _foldable(gain)
            products = _with_rest(products, gain, positive)
            return attrs.evolve(score(dsl.watch(products * positive), step), factors=(products, positive))

        return by_blocks

    def of_output(self, columns: Tile) -> dsl.Value:
        """What the finished sum of values must be multiplied by."""
        return 1 if "value" in self._by_token else self.variant.gain("value", self._site, column=columns)

    def summing(self, work: StageWork, keys: Callable[[Tile], Tile]) -> StageWork:
        """The same work, with its values summed in parts if their scales, or the instruction, need that."""
        request, by_token = self.variant.request, "value" in self._by_token
        dtype = request.dtype("value")
        if not by_token and not any(each.coarse and each.dtype is dtype for each in request.target.instructions):
            return work
        total = _SumInParts("part", work.accumulator.dtype, *work.accumulator.axes)
        state = _Settling(work.state)
        period = 1 if by_token else max(_COARSE_KEYS // work.rows.keys.size, 1)

        def scores(products: Tile, step: Tile) -> Scores:
            state.due = step % period == 0
            return work.scores(products, step)

        def thin(weights: Tile, step: Tile) -> Tile:
            weights = work.thin(weights, step)
            if not by_token:
                return weights
            scales = dsl.as_tile(self.variant.gain("value", self._site, keys(step)))
            unit = dsl.reduce_max(abs(scales), work.rows.keys) if scales.axes else scales
            total.next_unit.set(unit)
            return weights * dsl.where(scales == 0, 0, scales / unit) if scales.axes else weights

        return attrs.evolve(work, state=state, scores=scores, thin=thin, accumulator=total)


def _foldable(gain: Tile) -> Tile:
    """A state can fold only a moderate, positive factor into its exponent. A gain nearly always is one."""
    return dsl.minimum(dsl.maximum(abs(gain), 2.0**-40), 2.0**40)


def _with_rest(products: Tile, gain: Tile, folded: Tile) -> Tile:
    """The products, times what there is to a gain beyond its foldable part."""
    result = Variable.of("products", products)
    with dsl.when(dsl.any_in_plane(gain != folded), rare=True):
        result.set(result.get() * (gain / folded))
    return result.get()


class _SumInParts(Variable):
    """Products add to the latest part, in a unit of its own. Setting it, as a rescale does, starts the next part."""

    def __init__(self, name: str, dtype: Any, *axes: Any) -> None:
        super().__init__(name, dtype, *axes)
        self._settled, self._unit = Variable("settled", dtype, *axes), Variable("unit", dtype)
        self.next_unit = Variable.of("next_unit", dsl.full(1, dtype))
        self.set(0)

    def get(self) -> Tile:
        return super().get() * self._unit.get() + self._settled.get()

    def set(self, value: dsl.Value) -> None:
        self._settled.set(value)
        self._unit.set(self.next_unit.get())
        super().set(0)


class _Settling:
    """A state that also asks for a rescale whenever one is `due`."""

    def __init__(self, state: RunningState) -> None:
        self._state = state
        self.due: dsl.Value = False

    def observe(self, rows: Rows, state: Fields, scores: Scores) -> Observation:
        seen = self._state.observe(rows, state, scores)
        if seen.correction is None:
            return attrs.evolve(seen, correction=rows.full(1), changed=dsl.as_tile(self.due))
        return seen if seen.changed is None else attrs.evolve(seen, changed=seen.changed | self.due)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._state, name)
