"""Addressing: where the tokens of each sequence lie, in dense, packed or paged tensors.

Kernels see every tensor as [outer, heads, tokens, columns]. Dense tensors have a sequence at each outer index, packed
ones have all sequences end to end at the only one, and paged ones have a page at each. Offsets, lengths and page
numbers are clamped, so that bad ones give no stray access, and checked apart from that.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple, get_args

from attnkit import dsl
from attnkit.components.readers.offsets import Indices, Offsets, clamp, search
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import Signature

Side = Literal["query", "key"]
BAD_LENGTH = "kv_lens: a length is negative, or more than the cache holds for its sequence."
BAD_PAGE = "block_table: a page that is in use is not among the cache's."
BAD_ROW = "rows: a sequence's row is not among the block table's, or with no table among the cache's pages."


def side_of(name: str) -> Side:
    """Whether a tensor has a row for each query, or for each key."""
    return (
        "key"
        if name.removeprefix("read_").removesuffix("_gradient").rstrip("0123456789") in ("key", "value")
        else "query"
    )


class Bounds(NamedTuple):
    """Where one sequence lies. A start is zero on a side that is not packed."""

    q_start: Tile
    q_len: Tile
    kv_start: Tile
    kv_len: Tile
    sound: Tile
    """Nonzero if its offsets and length passed their checks."""


class Sequences:
    """The tensors of one call, by name.

    Packed tokens past the last offset form one more sequence, which has nothing to attend to. That gives them zeros.
    `held` is the side on which a kernel works, and so on which that sequence has tokens. The `coded` tensors are
    multiplied as they are, so 8-bit floats among them are read as such and not as bytes. `filled` is the one that the
    kernel reads ahead, if any.
    """

    def __init__(
        self, signature: Signature, held: Side = "query", coded: Collection[str] = (), filled: str | None = None
    ) -> None:
        self._signature, self._held, self._coded = signature, held, coded
        self._tensors: dict[str, dsl.Tensor] = {}
        self._recalled: tuple[Tile, Bounds] | None = None
        self._given = {side: self._of_caller(side, signature.head_dim) for side in get_args(Side)}
        query, key = self._given.values()
        self.heads, self.kv_heads, self.group = query.size(1), key.size(1), dsl.scalar("group", DType.int32, low=1)
        self.batches = self._offsets("query").batches if self.packed("query") else query.size(0)
        self.longest_query, self.longest_key = query.size(2), key.size(2)
        if signature.keys == "paged":
            self._pages = Indices("block_table", 2, signature.wide_indices)
            self.longest_key = dsl.where(key.size(0) > 0, self._pages.size(1) * signature.page_size, 0)
        elif signature.chosen_rows:
            self.longest_key = dsl.where(key.size(0) > 0, key.size(2), 0)
        for name in ("query", "key", "value"):
            self.declare(name, writable=name == filled)

    def columns(self, name: str) -> int:
        """The head size of a tensor, or of its gradient."""
        of_values = name.removeprefix("read_").removesuffix("_gradient") in ("value", "output", "attended")
        return self._signature.value_dim if of_values else self._signature.head_dim

    def declare(self, name: str, columns: int | None = None, *, writable: bool = False) -> dsl.Tensor:
        """Add a tensor that is laid out as the queries or the keys are. `load` and `store` add any that is new to them.

        A workspace stands in for one that is read ahead, and for its gradient.
        """
        signature = self._signature
        if name.removesuffix("_gradient") not in signature.read_ahead:
            self._tensors[name] = self._of_caller(name, columns or self.columns(name), writable)
        elif writable:
            self._tensors[name] = self.declare_workspace(f"read_{name}")
        else:
            columns, alignment = self._workspace_row(name)
            shape, promises = (None, None, None, columns), {"unit_stride": True, "narrow": signature.narrow}
            self._tensors[name] = dsl.Tensor(f"read_{name}", signature.dtype, shape, alignment=alignment, **promises)
        return self._tensors[name]

    def _of_caller(self, name: str, columns: int, writable: bool = False) -> dsl.Tensor:
        signature, stored = self._signature, self._signature.in_place.stored(name)
        dtype = signature.dtype if not stored else DType.of(stored.format) if name in self._coded else stored.dtype
        return dsl.Tensor(
            name,
            dtype,
            (None, None, None, stored.columns if stored else columns),
            unit_stride=True,
            alignment=signature.grain or (16 // dtype.bytes if signature.aligned else 1),
            narrow=signature.narrow,
            writable=writable,
        )

    def _workspace_row(self, name: str) -> tuple[int, int]:
        """Its columns, which are padded to be aligned if tiles count on that, and the elements that divide them."""
        alignment = 16 // self._signature.dtype.bytes if self._signature.aligned else self._signature.alignment
        return -(-self.columns(name) // alignment) * alignment, alignment

    def declare_workspace(self, name: str) -> dsl.Tensor:
        """Add a workspace with a row for each query, or for each key. For a cache, each sequence has its own pages."""
        signature, (columns, alignment) = self._signature, self._workspace_row(name)
        shape: list[dsl.Value] = [*self.shape(side_of(name)), columns]
        if self.cached(side_of(name)):
            shape[0] = self.batches * self._pages.size(1) if signature.keys == "paged" else self.batches
        self._tensors[name] = dsl.Tensor.workspace(
            name, signature.dtype, shape, alignment=alignment, narrow=signature.narrow
        )
        return self._tensors[name]

    def shape(self, side: Side) -> tuple[Tile, Tile, Tile]:
        """The outer size, heads and tokens of a side's tensors."""
        tensor = self._given[side]
        return tensor.size(0), tensor.size(1), tensor.size(2)

    def packed(self, side: Side) -> bool:
        """Whether a side's sequences lie end to end."""
        return (self._signature.queries if side == "query" else self._signature.keys) == "packed"

    def cached(self, side: Side) -> bool:
        """Whether a side's tensors have pages, and not sequences, at their outer indices."""
        return side == "key" and self._signature.keys in ("paged", "cached")

    def _offsets(self, side: Side) -> Offsets:
        return Offsets(f"cu_seqlens_{side[0]}", self.shape(side)[2], self._signature.wide_indices)

    def bounds(self, b: Tile) -> Bounds:
        """Read and check some sequences' offsets, for a later kernel to `recall`."""
        q_start, kv_start = (self._start(side, b) if self.packed(side) else dsl.as_tile(0) for side in get_args(Side))
        q_len, kv_len = self.lengths(b)
        return Bounds(q_start, q_len, kv_start, kv_len, dsl.as_tile(self.check(b)).to(DType.int32))

    def recall(self, b: Tile, bounds: Bounds) -> None:
        """From now on, take these for the bounds of this very `b`. That is much less work than reading them."""
        self._recalled = b, bounds

    def _known(self, b: dsl.Value) -> Bounds | None:
        return self._recalled[1] if self._recalled and self._recalled[0] is b else None

    def _start(self, side: Side, b: dsl.Value) -> Tile:
        if known := self._known(b):
            return known.q_start if side == "query" else known.kv_start
        return self._offsets(side).start(b)

    def _length(self, side: Side, b: Tile) -> Tile:
        if known := self._known(b):
            return known.q_len if side == "query" else known.kv_len
        if self.packed(side):
            length = dsl.maximum(self._start(side, b + 1) - self._start(side, b), 0)
            return length if side == self._held else dsl.where(b < self.batches, length, 0)
        if side == "query" or self._signature.keys == "dense":
            return self.shape(side)[2]
        return clamp(self._given_length(b), 0, self.longest_key)

    def _given_length(self, b: Tile) -> Tile:
        return Indices("kv_lens", 1, self._signature.wide_indices).load(b, bounded=(0,))

    def _given_row(self, b: Tile) -> Tile:
        return Indices("rows", 1, self._signature.wide_indices).load(b, bounded=(0,))

    def _row(self, b: Tile) -> Tile:
        """A sequence's row of the table, or with no table its page. It may lie past the last."""
        return dsl.nonnegative(dsl.maximum(self._given_row(b), 0)) if self._signature.chosen_rows else b

    def check(self, b: Tile) -> dsl.Value:
        """Check the offsets and the length of a sequence, or of a tile of them, and say whether they pass."""
        if known := self._known(b):
            return known.sound != 0
        sound: dsl.Value = True
        if self.packed("query"):
            sound = self._offsets("query").check(b) & self._check_rest(b)
        if self.packed("key"):
            return self._offsets("key").check(b) & sound
        if self._signature.keys != "dense":
            fits = self._given_length(b) == self._length("key", b)
            dsl.check(fits, BAD_LENGTH)
            sound = fits & sound
        if self._signature.chosen_rows:
            row, rows = self._given_row(b), self._pages if self._signature.keys == "paged" else self._tensors["key"]
            exists = ((row >= 0) & (row < rows.size(0))) | (self._given_length(b) <= 0)
            dsl.check(exists, BAD_ROW)
            sound = exists & sound
        return sound

    def _check_rest(self, b: Tile) -> Tile:
        """The tokens past the last offset may overlap any sequence unless all offsets pass, so they answer for all."""
        sound = dsl.Variable.of("sound", True)
        with dsl.when(dsl.any_in_plane(b == self.batches), rare=True):
            dsl.failed()  # reports other checks' failures, which say nothing of these tokens
            self._offsets("query").check_all()
            sound.set(~dsl.failed())
        return sound.get() | (b != self.batches)

    def check_all(self) -> Tile:
        """Check the offsets of every packed sequence, and say whether they pass."""
        for side in filter(self.packed, get_args(Side)):
            self._offsets(side).check_all()
        return ~dsl.failed()

    def check_pages(self, b: Tile, token: Tile) -> None:
        """Check the pages of those keys that a sequence has."""
        if self._signature.keys == "paged":
            page, length, known = self._page(b, token)[0], self._length("key", b), self._known(b)
            at_fault = known.sound == 0 if known else self._given_length(b) != length  # then that is what is reported
            dsl.check(((page >= 0) & (page < self.shape("key")[0])) | (token >= length) | at_fault, BAD_PAGE)

    def exists(self, b: Tile) -> dsl.Value:
        """Whether a sequence is the caller's, and not the tokens past the last offset."""
        return not self.packed("query") or b < self.batches

    def lengths(self, b: Tile) -> tuple[Tile, Tile]:
        """A sequence's queries and keys."""
        return self._length("query", b), self._length("key", b)

    def tiles(self, side: Side, rows: int, per_token: dsl.Value = 1, spare: dsl.Value = 0) -> tuple[Tile, Tile]:
        """The outer size, and how many tiles cover what lies at one outer index, with `spare` more a sequence."""
        outer, _, tokens = self.shape(side)
        if not self.packed(side):
            return outer, dsl.ceil_div(tokens * per_token, rows) + spare
        return outer, tokens * per_token // rows + (self.batches + 1) * (1 + spare)

    def first_tile(
        self, side: Side, b: dsl.Value, rows: int, per_token: dsl.Value = 1, spare: dsl.Value = 0
    ) -> dsl.Value:
        """Which of those is a sequence's first. Rounding down and adding one a sequence needs no running sum."""
        if not self.packed(side):
            return 0
        return dsl.nonnegative(self._start(side, b) * per_token) // rows + b * (1 + spare)

    def locate(
        self, side: Side, outer: Tile, tile: Tile, rows: int, per_token: dsl.Value = 1, spare: dsl.Value = 0
    ) -> tuple[Tile, Tile]:
        """The sequence of one of those tiles, and its place in it, which may lie past the end."""
        if not self.packed(side):
            return outer, tile
        by_lanes = dsl.target().vendor == "nvidia"  # AMD's chips have a scalar unit, and no vector registers to spare
        b = search(self.batches, lambda b, _: tile >= self.first_tile(side, b + 1, rows, per_token, spare), by_lanes)
        return b, dsl.nonnegative(tile - self.first_tile(side, b, rows, per_token, spare))

    def place(self, side: Side, b: Tile, token: Tile) -> tuple[dsl.Value, Tile]:
        """A token's outer index and row."""
        if self.packed(side):
            return 0, self._start(side, b) + token
        if side == "query" or self._signature.keys == "dense":
            return b, token
        last = dsl.nonnegative(self.shape(side)[0] - 1)
        if self._signature.keys == "cached":
            return dsl.minimum(self._row(b), last), token
        page, slot = self._page(b, token)
        return clamp(page, 0, last), slot

    def _place_in(self, name: str, b: Tile, token: Tile) -> tuple[dsl.Value, Tile]:
        """The same in one tensor, which may be a cache that has been read ahead."""
        if name not in self._signature.read_ahead or not self.cached(side_of(name)):
            return self.place(side_of(name), b, token)
        if self._signature.keys == "paged":
            index, token = dsl.divide(dsl.maximum(token, 0), self._signature.page_size)
            b = b * self._pages.size(1) + index
        return clamp(b, 0, self._tensors[name].size(0) - 1), token

    def _page(self, b: Tile, token: Tile) -> tuple[Tile, Tile]:
        """A key's entry in the table, and its slot. No token is masked, so that a page's tokens can share a look-up."""
        (index, slot), width = dsl.divide(dsl.maximum(token, 0), self._signature.page_size), self._pages.size(1)
        row = self._row(b)
        page = self._pages.load(row, dsl.minimum(index, width - 1), where=(width > 0) & (row < self._pages.size(0)))
        return page, slot

    def position(self, side: Side, b: Tile, token: Tile) -> Tile:
        """A token's index among all of a packed tensor's, or among all of a cache's slots."""
        outer, row = self.place(side, b, token)
        return outer * self.shape(side)[2] + row if self.cached(side) else row

    def holds(self, side: Side, b: Tile, token: Tile) -> dsl.Value:
        """Where a token belongs to its sequence, as far as the tensor's own bounds do not say so."""
        dense = (self._signature.queries if side == "query" else self._signature.keys) == "dense"
        return dense or token < self._length(side, b)

    def load(self, name: str, b: Tile, h: Tile, token: Tile, column: Tile) -> Tile:
        """Read; zero outside the sequence or the head."""
        side, tensor = side_of(name), self._tensors.get(name) or self.declare(name)
        inside = (token >= 0) & (column >= 0)
        outer, row = self._place_in(name, b, token)
        if side == "key" and self._signature.keys == "paged":
            # For a copy engine, one page is a box that ends where the sequence does.
            if not dsl.as_tile(outer).axes and token.axes and dsl.target().vendor != "amd":
                size = self._signature.page_size
                end = clamp(self._length(side, b) - dsl.divide(token, size)[0] * size, 0, size)
                return tensor.load(outer, h, row, column, where=inside, bounded=(3,), end=end)
            return tensor.load(outer, h, row, column, where=inside & self.holds(side, b, token), bounded=(3,))
        if self.holds(side, b, token) is True:
            return tensor.load(outer, h, row, column, where=inside, bounded=(2, 3))
        end = self.place(side, b, self._length(side, b))[1]
        return tensor.load(outer, h, row, column, where=inside, bounded=(3,), end=end)

    def load_box(self, name: str, b: Tile, h: Tile, first: Tile, offset: Tile, column: Tile, begin: Tile) -> Tile:
        """Read from the key `first` on, within its page; zero past the sequence's end, or else before `begin`."""
        page, row = self._place_in(name, b, first)
        end = clamp(self._length("key", b) - (first - row), 0, self._signature.page_size)
        return self._tensors[name].load(page, h, row + offset, column, bounded=(3,), end=end, begin=begin - first + row)

    def store(
        self, name: str, value: Tile, b: Tile, h: Tile, token: Tile, column: Tile, where: dsl.Value = True
    ) -> None:
        """Write what lies inside the sequence and the head."""
        tensor = self._tensors.get(name) or self.declare(name, writable=True)
        (outer, row), inside = self._place_in(name, b, token), dsl.as_tile(where) & self.holds(side_of(name), b, token)
        tensor.store(value, outer, h, row, column, where=inside, bounded=(2, 3))

    def read(self, tensor: dsl.Tensor, side: Side, b: Tile, h: Tile, token: Tile, *rest: dsl.Value) -> Tile:
        """Read any tensor that starts with a side's three dimensions; zero outside it, or the sequence."""
        outer, row = self.place(side, b, token)
        return tensor.load(outer, h, row, *rest, where=self.holds(side, b, token), bounded=range(2, tensor.ndim))

    def write(
        self, tensor: dsl.Tensor, side: Side, value: dsl.Value, b: Tile, h: Tile, token: Tile, *rest: dsl.Value
    ) -> None:
        """Write such a tensor."""
        outer, row = self.place(side, b, token)
        tensor.store(value, outer, h, row, *rest, where=self.holds(side, b, token), bounded=range(2, tensor.ndim))
