"""Applies the scales that quantised tensors leave out of the matrix products."""

from __future__ import annotations

import copy
from collections.abc import Callable

import attrs

from attnkit import dsl
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers.quantise import rounded
from attnkit.dsl import Tile, Variable
from attnkit.layout import Axis
from attnkit.traits import Scores, Site, StageWork

_Scoring = Callable[[Tile, Tile], Scores]


class Scales:
    """The scales of one job. `variant` has in its own scale those that are one number for the whole job."""

    def __init__(self, variant: Variant, site: Site) -> None:
        self.variant, self._site = variant, site
        self._joint: Tile | None = None
        blocks = {role: reader.gain_block for role, reader in variant.readers.items()}
        self._by_token = {role for role, block in blocks.items() if block and block[0] and variant.request.coded(role)}
        self._by_token |= set(filter(variant.request.rounded, blocks))
        self._of_rounding: dsl.Value = 1
        if variant.request.coded("key") and not self._by_token & {"query", "key"}:
            self._joint = variant.scale * variant.gain("query", site) * variant.gain("key", site)
            self.variant = copy.copy(variant)
            self.variant.scale = _foldable(self._joint)

    def note_rounding(self, queries: Tile, head: Axis) -> None:
        """Have the products make up for `rounded` queries. These are in the layout of the scores' rows."""
        scale = rounded(queries, head, self.variant.request.dtype("query"))[1]
        self._of_rounding = dsl.where(scale == 0, 1, scale)  # or padding would take the rare branches

    def _of_rows(self, rows: Site) -> dsl.Value:
        return self.variant.gain("query", rows, rows.q_idx) * self._of_rounding

    def of_products(
        self, rows: Site, keys: Callable[[Tile], Tile], score: _Scoring, moderate: bool = False
    ) -> _Scoring:
        """`score(products, step)`, for products that still lack their scales. `keys(step)` gives a step's tokens.

        `moderate` says that the method of that name holds, which spares a branch.
        """
        variant, joint = self.variant, self._joint
        if not variant.request.coded("key"):
            gain = variant.gain("key", self._site)
            # `watch` keeps a gain of unknown sign out of the scale, which states fold.
            return score if dsl.known(gain) == 1 else lambda products, step: score(dsl.watch(products * gain), step)

        def with_rest(products: Tile, gain: Tile) -> Tile:
            return products if moderate else _with_rest(products, gain)

        if joint is not None:
            return lambda products, step: score(with_rest(products.to(variant.dtype), joint), step)
        of_rows = self._of_rows(rows)

        def by_blocks(products: Tile, step: Tile) -> Scores:
            products = Variable.of("products", products.to(variant.dtype)).get()
            gain = self._of_block(rows, keys(step))
            if gain is None:
                of_keys = dsl.as_tile(variant.gain("key", self._site, keys(step)))
                scaled = products * of_rows * of_keys if of_keys.axes else products * (of_keys * of_rows)
                return score(dsl.watch(scaled), step)
            products, positive = with_rest(products, gain), _foldable(gain)
            return attrs.evolve(score(dsl.watch(products * positive), step), factors=(products, positive))

        return by_blocks

    def moderate(self, rows: Site, keys: Tile) -> dsl.Value:
        """Whether a state can fold all of the gain that it is given for these keys."""
        gain = self._joint
        if gain is None and self.variant.request.coded("key"):
            gain = self._of_block(rows, keys)
        return True if gain is None else ~dsl.any_in_plane(gain != _foldable(gain))

    def _of_block(self, rows: Site, keys: Tile) -> Tile | None:
        """The gain of each row, if these keys share one and nothing comes between it and the state."""
        variant = self.variant
        of_keys = dsl.as_tile(variant.gain("key", self._site, keys))
        if of_keys.axes or variant.blueprint.score or not variant.request.signature.positive_scale:
            return None
        return (of_keys * self._of_rows(rows)).broadcast(*rows.q_idx.axes)

    def of_output(self, columns: Tile) -> dsl.Value:
        """What the finished sum of values must be multiplied by."""
        return 1 if "value" in self._by_token else self.variant.gain("value", self._site, column=columns)

    def summing(self, work: StageWork, keys: Callable[[Tile], Tile]) -> StageWork:
        """The same work, with each step's values summed apart if their scales, or a coarse instruction, need that."""
        request = self.variant.request
        if "value" not in self._by_token:
            coarse = any(each.coarse and each.dtype is request.dtype("value") for each in request.target.instructions)
            return attrs.evolve(work, part_scale=lambda step: 1) if coarse else work

        def scales(step: Tile) -> Tile:
            return dsl.as_tile(self.variant.gain("value", self._site, keys(step)))

        def largest(step: Tile) -> Tile:
            return dsl.reduce_max(abs(scales(step)), work.rows.keys) if scales(step).axes else scales(step)

        def apply_dropout(weights: Tile, step: Tile) -> Tile:
            weights, each = work.apply_dropout(weights, step), scales(step)
            return weights * dsl.where(each == 0, 0, each / largest(step)) if each.axes else weights

        return attrs.evolve(work, apply_dropout=apply_dropout, part_scale=largest)


def _foldable(gain: Tile) -> Tile:
    """A state can fold only a moderate, positive factor into its exponent. A gain nearly always is one."""
    return dsl.minimum(dsl.maximum(abs(gain), 2.0**-40), 2.0**40)


def _with_rest(products: Tile, gain: Tile) -> Tile:
    """The products, times what there is to a gain beyond its foldable part."""
    result, folded = Variable.of("products", products), _foldable(gain)
    with dsl.when(dsl.any_in_plane(gain != folded), rare=True):
        result.set(result.get() * (gain / folded))
    return result.get()
