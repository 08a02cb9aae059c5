"""Which tiles of the streamed axis a held tile meets, and which of them need the mask.

A mask that is a band is solved in closed form. Any other is first classified block by block, into a table.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import attrs

from attnkit import dsl
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.pairs import Pairs
from attnkit.components.kernels.common.tables import has_few_classes
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.selection import SelectedList
from attnkit.components.kernels.masks.table_format import FIRST_PATTERN, WHOLE, WORD, TableFormat
from attnkit.components.readers.offsets import spread_over_plane
from attnkit.dsl import Tile
from attnkit.layout import Axis, Owner
from attnkit.targets import DType, Feature
from attnkit.traits import Scores, Site, Work

Watch = Callable[[Sequence[dsl.Requirement]], None]
"""Is told what a tile's scores require. The backward pass needs none, as it meets only what the forward pass did."""
Masking = Literal["branch", "bits", "last"]
"""Partial tiles take a branch. Or what follows goes by strips, and tests bits in every tile, or is hidden last."""
_Case = Literal["near", "far", "few"]
"""What a branch has found: that a tile lies off or on a plateau of distances, or that its tables have few classes."""


def by_length(variant: Variant, blocks: Blocks, work: Work) -> Work:
    """The work to do in this one's turn. Batches deal as if the mask were causal, and a table's order makes it so."""
    if blocks.solve(variant, *blocks.place(variant, work)).tight:
        return work
    form = TableFormat.of(variant, blocks)
    if not form.ordered:
        return work
    table = form.tensor()
    return attrs.evolve(work, tile=dsl.nonnegative(table.load(*_row_of(table, work), form.order_at)))


def _row_of(table: dsl.Tensor, work: Work) -> tuple[Tile, Tile, Tile]:
    """A dimension of size 1 is one on which the mask does not depend."""
    return dsl.minimum(work.b, table.size(0) - 1), dsl.minimum(work.h, table.size(1) - 1), work.tile


def _as_bits(parts: Iterator[Tile], held: Axis, streamed: Axis) -> Tile:
    """Where all the parts that are reached hold, as a test of a few words for each row."""
    number, bit = dsl.iota(streamed) // WORD, dsl.iota(streamed) % WORD
    words = [dsl.Variable.of("visible", dsl.full(-1, DType.int32, held)) for _ in range(0, streamed.size, WORD)]
    for part in parts:
        for place, word in enumerate(words):
            shown = dsl.where(part & (number == place), 1 << bit, 0).broadcast(held, streamed)
            word.set(word.get() & dsl.reduce_sum(shown, streamed))
    dsl.by_strips(streamed)
    own = words[0].get()
    for place, word in enumerate(words[1:], 1):
        own = dsl.where(number == place, word.get(), own)
    return own >> bit & 1 != 0


class Walk:
    """The steps of one job, from the last tile to the first.

    Tiles of keys start at the first that may be visible, so that nothing before a window is ever read.
    """

    def __init__(
        self, variant: Variant, site: Site, blocks: Blocks, tile: Tile, chosen: SelectedList | None = None
    ) -> None:
        """`chosen` stands in for the list of the tile's own query."""
        self._variant, self._blocks, self._solved = variant, blocks, blocks.solve(variant, site, tile)
        self.top, self.bottom, _ = blocks.span(variant, site, tile)
        self._begin = blocks.band(variant, site, tile).may[0] if blocks.page_run > 1 else dsl.as_tile(0)
        self._list = chosen or (SelectedList(variant, site, self.top) if variant.selected else None)
        if self._list:
            self._solved = self._solved._replace(may=self._list.span(blocks.columns, self._solved.may[1]))
        self._tile, self.heads = tile, variant.together if blocks.keys_held else 1
        """How many times a job takes the steps, with another query head each time."""
        self.columns, (start, stop) = blocks.columns, self._solved.may
        self._table, self._site, self.has_patterns = None, site, False
        self.pairs, self.has_bits = Pairs(variant, blocks), False
        self.steps = dsl.ceil_div(dsl.maximum(stop - start, 0), blocks.columns)
        if not self._solved.tight:
            self._form = TableFormat.of(variant, blocks)
            self._table = table = self._form.tensor()
            self.has_patterns, self.has_bits = self._form.patterns > 0, self._form.bits
            self._row = _row_of(table, blocks.work(variant, site, tile))
            self.steps = dsl.nonnegative(table.load(*self._row, self._form.count_at))
            self._shift = dsl.nonnegative(table.load(*self._row, self._form.shift_at)) if self._form.bounded else None

    def _entry(self, step: Tile) -> Tile:
        assert self._table is not None
        number = self.steps - step if self._shift is None else (self.steps - 1 - step >> self._shift) + 1
        return dsl.nonnegative(self._table.load(*self._row, self._form.count_at + number))

    def first(self, step: Tile) -> Tile:
        """The first token of a step's tile."""
        index = self.steps - 1 - step if self._table is None else self._entry(step) // self._form.radix
        if self._table is not None and self._shift is not None:
            index = dsl.nonnegative((index << self._shift) + (self.steps - 1 - step & (1 << self._shift) - 1))
        return dsl.nonnegative(self._solved.may[0] + index * self._blocks.columns)

    def _piece(self, step: Tile, size: int, ahead: dsl.Value) -> Tile:
        """Its first token. A piece wholly past the end repeats the last, which is as good: its keys are hidden."""
        if dsl.known(ahead) == 0:
            return self.first(step)
        last = dsl.nonnegative(self._site.kv_len - 1) // size * size
        return dsl.minimum(self.first(step) + ahead, dsl.maximum(last, self._solved.may[0]) if self.has_edge else last)

    def tokens(self, step: Tile, axis: Axis, ahead: dsl.Value = 0) -> Tile:
        """The tokens of a step's tile, or of a piece `ahead` into it."""
        first = self._piece(step, axis.size, ahead)
        if self._list and self._list.block % self.columns == 0:
            return self._list.keys_from(first, dsl.iota(axis))
        return self.keys_at(first + dsl.iota(axis))

    def held(self, axis: Axis) -> tuple[Site, Tile]:
        """The held tokens, and a site with their heads."""
        if not self._blocks.heads_packed:
            return self._site, self.top + dsl.iota(axis)
        rows = self._blocks.rows_of(self._variant, self._site, self._tile, axis)
        return self._site.at(h=rows.h), rows.q_idx

    def streamed(self, site: Site, step: Tile, axis: Axis) -> tuple[Site, Tile]:
        """The same for a step's tokens. The site has the step's own head."""
        return site, self.tokens(step, axis)

    def pad_held(self, axis: Axis) -> None:
        """Say which held rows are padding."""
        variant, blocks = self._variant, self._blocks
        if self._pads and blocks.heads_packed:
            dsl.padded(axis, self._site.q_len * variant.together - self._tile * blocks.rows)
        elif self._pads:
            dsl.padded(axis, self.bottom - self.top)

    def pad_streamed(self, step: Tile, axis: Axis) -> None:
        """Say which of a step's tokens lie past all that the held ones may see."""
        if self._pads:
            dsl.padded(axis, self._solved.may[1] - self.first(step))

    @property
    def _pads(self) -> bool:
        return self._variant.request.target.vendor == "cpu" and not self._variant.selected and self._blocks.run == 1

    @property
    def has_edge(self) -> bool:
        """Whether pieces of pages may start before the first visible key. They must then be read by `box`."""
        return dsl.known(self._begin) != 0

    def box(self, role: str, step: Tile, tokens: Axis, column: Tile, ahead: dsl.Value) -> Tile:
        """A piece of one page of keys or values, as they are stored; zero before the first visible key."""
        sequences, site, first = self._variant.sequences, self._site, self._piece(step, tokens.size, ahead)
        return sequences.load_box(role, site.b, site.h // sequences.group, first, dsl.iota(tokens), column, self._begin)

    def keys_at(self, places: Tile, *, checked: bool = False) -> Tile:
        """The places themselves, or the keys that the query has selected there."""
        return self._list.keys_at(places, checked=checked) if self._list else places

    def samples(self, first: dsl.Value, steps: Tile) -> Iterator[Tile]:
        """Loop over tiles of the keys that some steps read: one of each page, and of each selected block, checked."""
        axis, stride = spread_over_plane("sample"), self._variant.request.signature.page_size
        if self._list:
            stride = 1 if stride else math.gcd(self._list.block, self.columns)
        # Steps that a table lists lie apart. Others form one run, which starts with the last of them.
        runs, length = (steps, self.columns) if self._table else (dsl.minimum(steps, 1), steps * self.columns)
        each = dsl.ceil_div(dsl.maximum(length - 1, 0), stride) + 1
        for start in dsl.loop(0, runs * each, axis.size):
            index = dsl.minimum(start + dsl.iota(axis), dsl.nonnegative(runs * each - 1))
            run, index = (index // each, index % each) if self._table else (0, index)
            place = self.first(first + steps - 1 - run) + dsl.minimum(index * stride, length - 1)
            yield self.keys_at(place, checked=True)

    def mask_failed(self) -> dsl.Value:
        """Whether the kernel that built the table found that the mask fails a check in this tile's rows."""
        if self._table is None or not self._form.checked:
            return False
        return self._table.load(*self._row, self._form.failed_at) != 0

    def partial(self, step: Tile) -> Tile:
        """Whether a step's tile hides anything, by the mask or by running past the end."""
        if self._table is not None:
            return self._entry(step) % self._form.radix != WHOLE
        first, (start, stop) = self.first(step), self._solved.must
        return (first < start) | (first + self._blocks.columns > stop)

    def pattern(self, step: Tile, held: Axis, streamed: Axis) -> Tile:
        """For each score of a step, the word of the pattern that has its bit; anything if the step has no pattern."""
        assert self._table is not None and self.has_patterns
        number = dsl.maximum(self._entry(step) % self._form.radix - FIRST_PATTERN, 0)
        return self._table.load(*self._row, self._form.word_at(number, dsl.iota(streamed) // WORD, dsl.iota(held)))

    def easy_case(self, site: Site, *axes: Axis) -> tuple[_Case, Tile] | None:
        """The way in which a tile's lookups may cost less, if there is one, and whether it applies."""
        variant, signature, vendor = self._variant, self._variant.request.signature, self._variant.request.target.vendor

        def trace() -> Tile:
            with dsl.postponed():
                return variant.score(site, dsl.full(0, variant.dtype), checked=False)

        if signature.fetches and vendor == "nvidia" and (far := dsl.on_plateau(trace, *axes)) is not None:
            return "far", far
        chooses = signature.fewest_fetches < signature.fetches and vendor != "amd" and not signature.few_queries
        return ("few", few) if chooses and (few := has_few_classes(trace, *axes)) is not None else None

    def _traced(
        self, site: Site, products: Tile, axes: Sequence[Axis], watch: Watch | None, case: _Case | None = None
    ) -> Tile:
        # Going forward, a group that waits for its turn can meanwhile load its lines.
        request, (held, streamed) = self._variant.request, axes
        waits = watch is not None and Feature.ROLES in request.target.features and not request.signature.few_queries
        timing: dsl.Timing = "in place" if case == "near" else "first" if waits else "early"
        with dsl.hoisting(held, streamed, timing) if self._variant.blueprint.score else contextlib.nullcontext():
            with dsl.postponed() as required, self.pairs.serving(site, axes, few=case == "few"):
                values = self._variant.factored_score(site, products)
            if case == "far" and (found := dsl.plateaus(values, held, streamed)):
                values = dsl.levelled(values, found)
                required = [attrs.evolve(x, surely=dsl.levelled(x.surely, found)) for x in required]
            if watch:
                watch(required)
        return values

    def _score(self, site: Site, products: Tile, axes: Sequence[Axis], watch: Watch | None, branches: bool) -> Tile:
        if not branches or (easy := self.easy_case(site, *axes)) is None:
            return self._traced(site, products, axes, watch)
        cases: list[tuple[_Case | None, Tile]] = [("near" if easy[0] == "far" else None, ~easy[1]), easy]
        values = dsl.Variable.of("values", products)  # in place, or the products would outlive the first branch
        for case, holds in cases:
            with dsl.when(holds):
                values.set(self._traced(site, values.get(), axes, watch, case))
        return dsl.standing_for(values.get(), self._traced(site, products, axes, None))

    def whole_scores(self, site: Site, products: Tile, keys: Axis, *, watch: Watch) -> Scores:
        """The scores of a tile that is not partial, and is of the `easy_case` if there is one."""
        axes = sorted(products.axes, key=lambda axis: axis == keys)
        easy = self.easy_case(site, *axes)
        return Scores(
            values=self._traced(site, products, axes, watch, easy[0] if easy else None),
            site=site,
            hide=lambda tile, fill: dsl.as_tile(tile).broadcast(*products.axes),
            total=lambda tile: dsl.reduce_sum(dsl.as_tile(tile).broadcast(*products.axes), keys, partial=True),
        )

    def scores(
        self,
        site: Site,
        step: Tile,
        products: Tile,
        keys: Axis,
        *,
        whole_rows: bool = True,
        watch: Watch | None = None,
        masking: Masking = "branch",
    ) -> Scores:
        """A step's scores. Only partial tiles evaluate the mask.

        With `whole_rows`, held rows past the end are left unmasked, as nothing comes of them.
        """
        variant, partial = self._variant, self.partial(step)
        if not whole_rows:
            partial = partial | (self.top + self._blocks.rows > self.bottom)

        held, streamed = self._blocks.order(*sorted(products.axes, key=lambda axis: axis == keys))

        def shown(site: Site = site) -> Tile:
            # The mask is checked with its table, or where it is solved. A selection has neither.
            with contextlib.nullcontext() if variant.selected else dsl.postponed(), self.pairs.serving(site):
                return variant.mask(site)

        def evaluated(site: Site = site) -> Tile:
            return shown(site) & (site.kv_idx < site.kv_len if whole_rows else variant.inside(site))

        def drawn() -> Tile:
            return self.pattern(step, held, streamed) >> dsl.iota(streamed) % WORD & 1 != 0

        cases: list[tuple[Tile, Callable[[], Tile]]] = [(partial, evaluated)]
        if self.has_patterns:
            has_one = self._entry(step) % self._form.radix >= FIRST_PATTERN
            cases = [(has_one, drawn), (partial & ~has_one, evaluated)]
        if self.has_bits:  # every tile may be partial, and testing the lengths too would take most of the time
            edge = self.first(step) + self.columns > self._blocks.order(site.q_len, site.kv_len)[1]
            edge = edge if whole_rows else edge | (self.top + self._blocks.rows > self.bottom)
            cases = [(partial & ~edge, shown), (partial & edge, evaluated)]

        def evaluated_by_halves() -> Iterator[Tile]:
            """All of a tile's 64-bit values at once would spill registers, and slow the steps that have patterns."""
            size, own = -(-streamed.size // 2), self._blocks.order(site.q_idx, site.kv_idx)[0]
            for half in dsl.loop(2):
                tokens = self.first(step) + half * size + dsl.iota(streamed) % size
                yield (dsl.iota(streamed) // size != half) | evaluated(self._blocks.at(site, own, tokens))

        def parts() -> Iterator[Tile]:
            """What a score must pass, each from within its branch."""
            by_halves = self.has_patterns and self._form.wide
            for holds, visible in cases:
                with dsl.when(holds):
                    yield from evaluated_by_halves() if by_halves and visible is evaluated else [visible()]

        bits = _as_bits(parts(), held, streamed) if masking == "bits" else None
        if masking == "last":
            dsl.by_strips(streamed)

        def hide(tile: Tile, fill: float) -> Tile:
            if bits is not None:
                return dsl.where(bits, tile, fill).broadcast(*products.axes)
            masked = dsl.Variable.of("masked", dsl.as_tile(tile).broadcast(*products.axes))
            for part in parts():
                masked.set(dsl.where(part, masked.get(), fill))
            return masked.get()

        def total(tile: Tile) -> Tile:
            if bits is not None:
                return dsl.reduce_sum(hide(tile, 0), keys, partial=True)
            tile = dsl.as_tile(tile).broadcast(*products.axes)
            axes = [axis.without(Owner.REGISTER) if axis == keys else axis for axis in tile.axes]
            result = dsl.Variable("visible_sum", tile.dtype, *axes)
            for holds, visible in cases:
                with dsl.when(holds):
                    result.set(dsl.reduce_sum(dsl.where(visible(), tile, 0).broadcast(*tile.axes), keys, partial=True))
            with dsl.when(~partial):
                result.set(dsl.reduce_sum(tile, keys, partial=True))
            return result.get()

        values = self._score(site, products, (held, streamed), watch, masking == "branch")
        return Scores(values=values, hide=hide, total=total, site=site)
