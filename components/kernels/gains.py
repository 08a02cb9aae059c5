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


class Gains:
    """The scales of one job. `variant` has in its own scale those that are one number for the whole job."""

    def __init__(self, variant: Variant, site: Site) -> None:
        self.variant, self._site, self._left = variant, site, None
        blocks = {role: gain_block(getattr(variant.blueprint, f"{role}_reader")) for role in ("query", "key", "value")}
        self._by_token = {role for role, block in blocks.items() if block and block[0] and variant.request.coded(role)}
        if variant.request.coded("key") and not self._by_token & {"query", "key"}:
            joint = variant.scale * variant.gain("query", site) * variant.gain("key", site)
            self.variant = copy.copy(variant)
            # A state can fold only a moderate, positive scale into its exponent. It nearly always is one.
            self.variant.scale = dsl.minimum(dsl.maximum(abs(joint), 2.0**-40), 2.0**40)
            self._left = dsl.where(joint == self.variant.scale, 1, joint / self.variant.scale)

    def of_products(self, rows: Site, keys: Callable[[Tile], Tile]) -> Callable[[Tile, Tile], Tile]:
        """What turns a step's products into Q·Kᵀ. `keys(step)` gives its tokens."""
        variant, left = self.variant, self._left
        if not variant.request.coded("key"):
            gain = variant.gain("key", self._site)
            # `watch` keeps a gain of unknown sign out of the scale, which states fold.
            return lambda products, step: products if dsl.known(gain) == 1 else dsl.watch(products * gain)
        of_rows = 1 if left is not None else variant.gain("query", rows, rows.q_idx)

        def scaled(products: Tile, step: Tile) -> Tile:
            result = Variable.of("products", products.to(variant.dtype))
            if left is None:
                of_keys = dsl.as_tile(variant.gain("key", self._site, keys(step)))
                result.set(result.get() * of_rows * of_keys if of_keys.axes else result.get() * (of_keys * of_rows))
            else:
                with dsl.when(left != 1, rare=True):
                    result.set(result.get() * left)
            return result.get()

        return scaled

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

        return attrs.evolve(work, state=state, scores=scores, thin=thin, accumulator=total)  # type: ignore[arg-type]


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
