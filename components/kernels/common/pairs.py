"""Tensors with an element for each score, such as a dense bias or a boolean mask, are read a tile at a time.

Any lookup qualifies whose last two indices are `q_idx` and `kv_idx`. Numbers come from aligned rows, through stage
memory or by wide loads. Booleans are first packed into bits, once for all the heads that share them.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.passes import ALIGNED, DISTINCT
from attnkit.components.kernels.common.tables import by_class, from_table, is_filled
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers.offsets import clamp
from attnkit.dsl import Lookup, Tile
from attnkit.layout import Axis, lane, plane, register
from attnkit.targets import DType, Feature
from attnkit.traits import Read, Request, Site

_WORD, _PLANES = 32, 4
_BITS = "bits"


def _pays(request: Request) -> bool:
    """The CPU's back end finds the runs in any load."""
    signature = request.signature
    return signature.tiled_pairs and not (signature.few_queries or signature.selected or request.target.vendor == "cpu")


def _dims(variant: Variant, lookup: Lookup, site: Site) -> tuple[int, int] | None:
    """Which dimensions the query and the key index, if a lookup is of pairs and worth serving."""
    if not _pays(variant.request) or (rank := lookup.tensor.ndim) < 2:
        return None
    if any(dsl.depends_on(each, index) for each in lookup.positions[:-2] for index in (site.q_idx, site.kv_idx)):
        return None
    orders = (rank - 2, rank - 1), (rank - 1, rank - 2)
    return next((dims for dims in orders if all(map(lookup.is_at, dims, (site.q_idx, site.kv_idx)))), None)


def _packs(lookup: Lookup) -> bool:
    return lookup.tensor.dtype is DType.bool


def _leading(tensor: dsl.Tensor, lookup: Lookup) -> list[Tile]:
    """Its first indices, for a tensor in which what repeats has a size of 1."""
    return [clamp(at, 0, dsl.maximum(tensor.size(dim) - 1, 0)) for dim, at in enumerate(lookup.positions[:-2])]


def _distinct(name: str, dtype: DType, rank: int) -> dsl.Tensor:
    return dsl.Tensor(f"{DISTINCT}{name}", dtype, [None] * rank)


def _rows(lookup: Lookup, down: Tile, across: Tile, clamped: bool = False) -> Tile:
    """A box of a tensor; zero outside it. An index that is `clamped` to an empty tensor lies before it."""
    dtype, rank = lookup.tensor.dtype, lookup.tensor.ndim
    vector = 16 // dtype.bytes
    name = f"{ALIGNED}{lookup.tensor.name}"
    tensor = dsl.Tensor(name, dtype, [None] * rank, unit_stride=True, alignment=vector, multiple=vector, narrow=True)
    there = not clamped or is_filled(tensor)
    return tensor.load(*_leading(tensor, lookup), down, across, where=there, bounded=(rank - 2, rank - 1))


def by_rows(request: Request, token: Tile, column: Tile) -> contextlib.AbstractContextManager[object]:
    """Serve a writer's floats that are indexed by its own token and column, such as a gate, by wide loads too."""

    def serve(lookup: Lookup) -> Tile | None:
        others = range(lookup.tensor.ndim - 1)
        has_both = any(lookup.is_at(dim, token) for dim in others) and lookup.is_at(-1, column)
        if not (has_both and lookup.tensor.dtype.is_float and _pays(request)):
            return None
        return _rows(lookup, lookup.positions[-2], column, clamped=True)

    return dsl.serving_lookups(serve)


class Pairs:
    """Serves the lookups of one kernel's steps."""

    def __init__(self, variant: Variant, blocks: Blocks) -> None:
        self._variant, self._blocks = variant, blocks
        self._landed: list[dsl.Shared] = []

    def receive(self, tiles: Mapping[str, dsl.Shared]) -> None:
        """Take a step's tiles of the signature's `pairs` from stage memory."""
        self._landed = [tiles[name] for name in self._variant.request.signature.pair_streams if name in tiles]

    def serving(
        self, site: Site, scores: Sequence[Axis] = (), few: bool = False
    ) -> contextlib.AbstractContextManager[object]:
        """Serve the hooks that are traced at a step's site.

        Only `scores`, over these axes, are staged and have their tables served. `few` says that it `has_few_classes`.
        """
        met: list[Tile] = []

        def serve(lookup: Lookup) -> Tile | None:
            if (dims := _dims(self._variant, lookup, site)) is None:
                if few and (tile := by_class(lookup, *scores)) is not None:
                    return tile
                return from_table(lookup, *scores) if scores and _pays(self._variant.request) else None
            if _packs(lookup):
                return self._bit(lookup, dims, self._blocks.order(site.q_idx, site.kv_idx)[1])
            if not _is_boxed(lookup, dims):
                return None
            box = _rows(lookup, site.q_idx, site.kv_idx)
            if scores and self._landed:
                held, streamed = self._blocks.order(site.q_idx, site.kv_idx)
                return self._landed[_number(met, box)].load(*held.axes, *streamed.axes)
            return box

        return dsl.serving_lookups(serve)

    def _words(self, lookup: Lookup, dims: tuple[int, int], streamed: Tile) -> list[Tile]:
        """For each score, the word that has its bit; and the next too, unless the tile starts where a word does."""
        (held, along), rank = self._blocks.order(*dims), lookup.tensor.ndim
        name = "_".join([_BITS, self._blocks.side, str(along), lookup.tensor.name])
        bits = dsl.Tensor(name, DType.int32, [None] * rank, unit_stride=True)
        first, offset = dsl.aligned_parts(streamed, 1)
        row = clamp(lookup.positions[held], 0, bits.size(-1) - 1)
        aligned = dsl.known(first) == 0 or dsl.known(dsl.aligned_parts(streamed, _WORD)[0]) is None
        places = (first // _WORD + ahead + offset // _WORD for ahead in range(2 - aligned))
        return [bits.load(*_leading(bits, lookup), clamp(at, 0, bits.size(-2) - 1), row) for at in places]

    def _bit(self, lookup: Lookup, dims: tuple[int, int], streamed: Tile) -> Tile:
        (word, *following), (first, offset) = self._words(lookup, dims, streamed), dsl.aligned_parts(streamed, 1)
        for high in following:
            low, high, shift = (each.to(DType.uint32) for each in (word, high, first % _WORD))
            word = dsl.bitcast(low >> shift | high << 1 << _WORD - 1 - shift, DType.int32)
        return word >> offset % _WORD & 1 != 0

    def prefetch(self, site: Site) -> None:
        """Start loading the mask's bits. The rest of it is traced elsewhere, and so stays within its branch."""
        held, streamed = self._blocks.order(site.q_idx, site.kv_idx)
        elsewhere = self._blocks.at(site, held, dsl.symbol("elsewhere"))

        def serve(lookup: Lookup) -> None:
            if (dims := _dims(self._variant, lookup, elsewhere)) and _packs(lookup):
                self._words(lookup, dims, streamed)

        with dsl.serving_lookups(serve), dsl.postponed():
            self._variant.mask(elsewhere)

    def read(self, stream: str, site: Site, top: Tile, left: Tile) -> Read:
        """How stage memory reads the tile whose first query and key are these."""

        def read(queries: Axis, keys: Axis) -> Tile:
            boxes = _boxes(self._variant, site.at(q_idx=top + dsl.iota(queries), kv_idx=left + dsl.iota(keys)))
            return boxes[self._variant.request.signature.pair_streams.index(stream)]

        return read


def _is_boxed(lookup: Lookup, dims: tuple[int, int]) -> bool:
    return (lookup.tensor.dtype.is_float or lookup.tensor.dtype.bytes >= 4) and dims[0] < dims[1]


def _number(met: list[Tile], box: Tile) -> int:
    """A box's place among the different ones that have been met."""
    if not any(dsl.depends_on(box, each) and dsl.depends_on(each, box) for each in met):
        met.append(box)
    return next(place for place, each in enumerate(met) if dsl.depends_on(box, each) and dsl.depends_on(each, box))


def _survey(trace: Callable[[], object], variant: Variant, site: Site) -> list[tuple[Lookup, tuple[int, int]]]:
    found = []

    def note(lookup: Lookup) -> None:
        if dims := _dims(variant, lookup, site):
            found.append((lookup, dims))

    with dsl.serving_lookups(note), dsl.valid_where(lambda: False), dsl.postponed():
        trace()
    return found


def _boxes(variant: Variant, site: Site) -> list[Tile]:
    """The different boxes that the scores read, in order."""
    products, met = dsl.Variable("products", variant.dtype, *site.q_idx.axes, *site.kv_idx.axes).get(), list[Tile]()
    for lookup, dims in _survey(lambda: variant.score(site, products, checked=False), variant, site):
        if _is_boxed(lookup, dims):
            _number(met, _rows(lookup, site.q_idx, site.kv_idx))
    return met


def _anywhere(variant: Variant) -> Site:
    site = variant.site(*(dsl.scalar(name, DType.int32, low=0) for name in "bh"))
    return site.at(q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))


def stageable_pairs(blueprint: Blueprint, request: Request) -> tuple[DType, ...]:
    """The types of the tiles that a copy engine could bring in for the scores. A window would misalign them."""
    signature, has_engine = request.signature, Feature.BULK_COPY in request.target.features
    if not (has_engine and blueprint.score and signature.tiled_pairs) or signature.keys != "dense" or signature.splits:
        return ()
    with dsl.kernel("probe", request.target, 1), dsl.valid_where(lambda: False):
        variant = Variant(blueprint, request)
        site = _anywhere(variant)
        if not (boxes := _boxes(variant, site)):
            return ()
        start = Blocks(2, 2).band(variant, site, dsl.cube_index()).may[0]
        return tuple(each.dtype for each in boxes) if dsl.known(start) == 0 else ()


def fetches_of_score(blueprint: Blueprint, request: Request) -> tuple[int, int]:
    """See `Signature.fetches` and `Signature.fewest_fetches`."""
    if not blueprint.score:
        return 0, 0
    with dsl.kernel("probe", request.target, 1), dsl.valid_where(lambda: False):
        variant = Variant(blueprint, request)
        anywhere, axes = _anywhere(variant), (Axis("query", [lane(8), register(2)]), Axis("key", [register(128)]))

        def count(alignment: int, few: bool) -> int:
            q_idx, kv_idx = (dsl.iota(axis) + dsl.cube_index() * alignment for axis in axes)
            site = anywhere.at(q_idx=q_idx, kv_idx=kv_idx)

            def serve(lookup: Lookup) -> Tile | None:
                chosen = few and dsl.Terms(*axes).class_dim(lookup.positions) is not None
                return dsl.scalar("tile", lookup.tensor.dtype) if chosen or _dims(variant, lookup, site) else None

            with dsl.serving_lookups(serve):
                score = variant.score(site, dsl.Variable("products", variant.dtype, *axes).get(), checked=False)
            return dsl.fetches(score, *axes)

        aligned = dsl.known(Blocks(2, 2).band(variant, anywhere, dsl.cube_index()).may[0]) == 0
        most = count(1, False)
        return most, max(count(max(dsl.SQUARES) if aligned else 1, True), 1) if most > 1 else most


def mask_has_bits(variant: Variant) -> bool:
    """Whether the mask reads a boolean tensor of pairs."""
    zero = dsl.as_tile(0)
    site = variant.site(zero, zero).at(q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
    return any(_packs(lookup) for lookup, _ in _survey(lambda: variant.mask(site), variant, site))


def heads_may_differ(variant: Variant) -> Tile:
    """Whether the mask may tell heads apart, as the host finds it. A tensor that is expanded along them does not."""
    h, zero = dsl.symbol("h"), dsl.as_tile(0)
    with dsl.valid_where(lambda: False):
        site = variant.site(zero, h).at(b=dsl.symbol("b"), q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
        indexed = dsl.indexed_by(site.visible(variant.blueprint.mask), h)
    if indexed is None or not variant.request.signature.tiled_pairs:
        return dsl.as_tile(indexed != [])
    doubts = [dsl.as_tile(False)]
    for spec, dim in indexed:
        whole = dsl.Tensor(spec.name, spec.dtype, spec.shape)
        doubts += [
            _distinct(spec.name, spec.dtype, whole.ndim).size(dim) > 1,
            whole.size(dim) < variant.sequences.heads,
        ]
    return functools.reduce(operator.or_, doubts)


def packing_kernels(blueprint: Blueprint, request: Request, readers: Iterable[dsl.Kernel]) -> list[dsl.Kernel]:
    """The kernels that make the bits which these ones read."""
    ranks = {name: len(spec.shape) for each in readers for name, spec in each.tensors.items()}
    return [_pack(blueprint, request, name, rank) for name, rank in ranks.items() if name.startswith(f"{_BITS}_")]


def _pack(blueprint: Blueprint, request: Request, name: str, rank: int) -> dsl.Kernel:
    """Bits are [..., words of streamed tokens, held tokens]. Past a size they repeat the last, as lookups do."""
    (_, side, digit, source), lanes = name.split("_", 3), request.target.plane_size
    with dsl.kernel("pack_bits", request.target, _PLANES) as kernel:
        tensor, sequences = _distinct(source, DType.bool, rank), Variant(blueprint, request).sequences
        along = int(digit)
        held, longest = 2 * rank - 3 - along, (sequences.longest_query, sequences.longest_key)
        rows, columns = map(dsl.minimum, map(tensor.size, (held, along)), longest[:: 1 if side == "query" else -1])
        sizes = [*map(tensor.size, range(rank - 2)), dsl.ceil_div(columns, _WORD), rows]
        bits = dsl.Tensor.workspace(name, DType.int32, [dsl.maximum(size, 1) for size in sizes])
        if along == rank - 1:  # lanes run along memory either way
            bit, word = Axis("bit", [register(4), lane(8)]), Axis("word", [lane(lanes // 8, 8)])
            row = Axis("held", [register(8), plane(_PLANES)])
        else:
            bit, word, row = Axis("bit", [register(_WORD)]), Axis("word", [plane(_PLANES)]), Axis("held", [lane(lanes)])
        counts = [*map(bits.size, range(rank))]
        counts[-2:] = dsl.ceil_div(counts[-2], word.size), dsl.ceil_div(counts[-1], row.size)
        dsl.launch(functools.reduce(operator.mul, counts, dsl.full(1, DType.int64)))
        at, rest = list[Tile](), dsl.cube_index()
        for count in reversed(counts):
            at, rest = [rest % count, *at], rest // count
        words, tokens = at[-2] * word.size + dsl.iota(word), at[-1] * row.size + dsl.iota(row)
        indices = {held: tokens, along: words * _WORD + dsl.iota(bit)}
        inside = [dsl.minimum(indices[dim], dsl.nonnegative(tensor.size(dim) - 1)) for dim in sorted(indices)]
        shown = tensor.load(*at[:-2], *inside, where=is_filled(tensor))
        packed = dsl.reduce_sum(shown.to(DType.int32) << dsl.iota(bit), bit)
        bits.store(packed, *at[:-2], words, tokens, bounded=(rank - 2, rank - 1))
    return kernel
