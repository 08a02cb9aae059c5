"""The keys that one query has selected. Its blocks are laid end to end, and a walk counts places along them."""

from __future__ import annotations

from attnkit import dsl
from attnkit.components.kernels.common.blocks import keys_before_windows
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers.offsets import spread_over_plane
from attnkit.dsl import Tile
from attnkit.traits import Site


class SelectedList:
    """The list of a site's head, for one query. A place that has no key gives one past the sequence's end."""

    def __init__(self, variant: Variant, site: Site, query: Tile) -> None:
        assert variant.selected is not None
        self._variant, self._site, self._lists = variant, site, variant.selected
        self.block = variant.request.signature.selection.block
        outer, row = variant.sequences.place("query", site.b, query)
        self._at = outer, site.h // (variant.sequences.heads // self._lists.size(1)), row
        self._count = self._lists.size(3)

    def span(self, step: int, stop: Tile) -> tuple[Tile, Tile]:
        """The places to walk, of those up to `stop`, from a multiple of `step`. Sorting has put unused ones first."""
        if not self._variant.request.signature.selection.as_sets:
            return dsl.as_tile(0), stop
        entries, count = spread_over_plane("entry"), self._count
        first = dsl.Variable.of("first_used", count.broadcast(entries))
        for ahead in dsl.loop(0, count, entries.size):
            index = ahead + dsl.iota(entries)
            first.set(dsl.minimum(first.get(), dsl.where(self._entry(index) == -1, count, index)))
        return dsl.nonnegative(dsl.reduce_min(first.get(), entries) * self.block) // step * step, stop

    def keys_at(self, places: Tile, *, checked: bool = False) -> Tile:
        """The keys at any places."""
        return self._within_windows(self._keys(places, checked))

    def keys_from(self, first: Tile, offsets: Tile) -> Tile:
        """The keys at places that lie in one block. They are consecutive, which makes their addresses cheap."""
        return self._within_windows(self._keys(first, False) + offsets)

    def _entry(self, index: Tile) -> Tile:
        return self._lists.load(*self._at, index, bounded=(2, 3))

    def _keys(self, places: Tile, checked: bool) -> Tile:
        site, (index, offset) = self._site, dsl.divide(places, self.block)
        chosen, blocks = self._entry(index), dsl.ceil_div(site.kv_len, self.block)
        used = index < self._count
        if checked:
            dsl.check(
                ((chosen >= -1) & (chosen < blocks)) | ~used | ~dsl.as_tile(self._variant.sequences.exists(site.b)),
                "selected: an index is neither -1 nor within its query's sequence.",
            )
        return dsl.nonnegative(
            dsl.where(used & (chosen >= 0) & (chosen < blocks), chosen * self.block + offset, site.kv_len)
        )

    def _within_windows(self, keys: Tile) -> Tile:
        """Keys before every window may hold NaN, so they are not read either."""
        unseen = keys_before_windows(self._variant, self._site)
        return keys if dsl.known(unseen) == 0 else dsl.nonnegative(dsl.where(keys >= unseen, keys, self._site.kv_len))


class OneBlock(SelectedList):
    """A list of one place, which many queries have in common."""

    def __init__(self, variant: Variant, site: Site, block: Tile) -> None:
        super().__init__(variant, site, dsl.as_tile(0))
        self._chosen, self._count = block, dsl.as_tile(1)

    def span(self, step: int, stop: Tile) -> tuple[Tile, Tile]:
        """A bad block has a place, so that it is checked."""
        keys = dsl.minimum(self._site.kv_len - self._chosen * self.block, self.block)
        return dsl.as_tile(0), dsl.nonnegative(dsl.where(self._chosen < 0, -1 - self._chosen, keys))

    def _entry(self, index: Tile) -> Tile:
        return self._chosen
