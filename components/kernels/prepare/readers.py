"""Runs a reader once for each element, so that the kernels which attend can copy its results as they are.

They find a gradient with respect to those results, which a further kernel takes back through the reader.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection

import attrs

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.components.kernels.common.blocks import keys_in_windows
from attnkit.components.kernels.common.totals import scatter
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.readers.sequences import Sequences, side_of
from attnkit.dsl import Tile
from attnkit.layout import spread
from attnkit.targets import DType
from attnkit.traits import Pullback, Request, Site

_PLANES, _ELEMENTS = 4, 1024
_HEADS = 4
"""That a GPU's cube reads together, so that they share what the reader finds for a position, such as its angles."""
_MOST_SHIFTS = 8
_Shift = tuple[int, int]
"""Tokens and columns, from an element of a reader's result to one that it loads."""


def reader_kernels(blueprint: Blueprint, request: Request) -> list[dsl.Kernel]:
    """One for each tensor that is read ahead."""
    return [_reader_kernel(blueprint, request, role) for role in request.signature.read_ahead]


def _planes(request: Request) -> int:
    return 1 if request.target.vendor == "cpu" else _PLANES


class _Patch:
    """One cube's tokens, of a few heads."""

    def __init__(self, blueprint: Blueprint, request: Request, role: str) -> None:
        self.role, side, lanes = role, side_of(role), request.target.plane_size
        self.variant = Variant(blueprint, attrs.evolve(request, signature=request.signature.in_place), side)
        self.workspaces = Sequences(request.signature, side, filled=role)
        sequences, on_cpu = self.variant.sequences, request.target.vendor == "cpu"
        self.size, vector = self.variant.columns(role), 1 if on_cpu else 16 // request.signature.dtype.bytes
        step = lanes if on_cpu else 32 if self.size <= 32 else 8 * vector
        padded = -(-self.size // step) * step
        rows = 32 if on_cpu else max(_ELEMENTS >> (padded - 1).bit_length(), _PLANES)
        self.axes = spread(("token", rows), ("column", padded), planes=_planes(request), lanes=lanes, vector=vector)
        self.shifts, loads = self._survey()
        together = 1 if on_cpu or loads > _MOST_SHIFTS else _HEADS

        (outer, down), heads, cube = sequences.tiles(side, rows), sequences.shape(side)[1], dsl.cube_index()
        if sequences.cached(side):
            outer, down = sequences.batches, dsl.ceil_div(sequences.longest_key, rows)
        across = dsl.ceil_div(heads, together)
        dsl.launch(outer.to(DType.int64) * across * down)
        self.b, tile = sequences.locate(side, cube // across // down, cube // across % down, rows)
        self.first, first_head = tile * rows, cube % across * together
        self.token, self.column = self.first + dsl.iota(self.axes[0]), dsl.iota(self.axes[1])
        self.length = sequences.lengths(self.b)[side == "key"]
        self.heads = [
            (dsl.minimum(first_head + each, dsl.nonnegative(heads - 1)), first_head + each < heads)
            for each in range(together)
        ]
        """Each with whether it is there. One that is not repeats the last."""

    def site(self, b: Tile, h: Tile) -> Site:
        return self.variant.site(b, h if self.role == "query" else h * self.variant.sequences.group)

    def read(self, b: Tile, h: Tile, token: Tile, column: Tile) -> Tile:
        return self.variant.read_at(self.role, self.site(b, h), token, column).broadcast(*self.axes)

    def loads(self, b: Tile, tile: Tile, token: Tile) -> list[tuple[int | None, Tile, Tile]]:
        """What a result has loaded of the tensor itself: how many tokens away if that is known, where, and what."""
        row = self.variant.sequences.place(side_of(self.role), b, token)[1]
        own = [each for each in dsl.loads_behind([tile]) if each.tensor == self.role]
        return [(dsl.shift_between(each.indices[2], row), each.indices[3], each.value) for each in own]

    def _survey(self) -> tuple[list[_Shift] | None, int]:
        """The shifts of the reader's loads, unless they are many or unknown; and how many loads it has."""
        b, column = dsl.cube_index(), dsl.iota(self.axes[1])
        token = dsl.nonnegative(dsl.Variable("token", DType.int32, self.axes[0]).get())
        with dsl.when(False), dsl.valid_where(lambda: False):
            loads = self.loads(b, self.read(b, b, token, column), token)
        shifts = set[_Shift]()
        for down, at, _ in loads:
            if down is None or (across := dsl.column_shifts(at, column, self.size)) is None:
                return None, len(loads)
            shifts.update((down, each) for each in across)
        return sorted(shifts) if len(shifts) <= _MOST_SHIFTS else None, len(loads)


def _reader_kernel(blueprint: Blueprint, request: Request, role: str) -> dsl.Kernel:
    with dsl.kernel(f"read_{role}", request.target, _planes(request)) as kernel:
        patch = _Patch(blueprint, request, role)
        b, token, start, stop = patch.b, patch.token, dsl.as_tile(0), patch.length
        if role != "query":
            start, stop = keys_in_windows(patch.variant, patch.site(b, dsl.as_tile(0)))
        with dsl.when((patch.first + patch.axes[0].size > start) & (patch.first < patch.length)):
            with dsl.valid_where(lambda: (token >= start) & (token < stop)):
                tiles = [patch.read(b, h, token, patch.column) for h, _ in patch.heads]
            for tile, (h, there) in zip(tiles, patch.heads, strict=True):
                gain = patch.variant.gain(role, patch.site(b, h))
                patch.workspaces.store(role, tile * gain, b, h, token, patch.column, where=there)
    return kernel


def reader_gradient_kernel(blueprint: Blueprint, request: Request, role: str, wanted: Collection[str]) -> dsl.Kernel:
    """Finds the gradients of whatever the reader loads. The forward pass has checked its indices."""
    name = f"{role}_gradient"
    with dsl.kernel(f"read_{role}_backward", request.target, _planes(request)) as kernel:
        patch = _Patch(blueprint, request, role)
        patch.workspaces.declare(name, writable=True)
        gathered = patch.shifts is not None and role in wanted
        with dsl.valid_where(lambda: False):
            tiles = [_gathered(patch, h) for h, _ in patch.heads] if gathered else []
            for h, there in patch.heads:
                _scatter(patch, h, there, frozenset(wanted) - ({role} if gathered else set()))
        for tile, (h, there) in zip(tiles, patch.heads, strict=False):
            patch.variant.sequences.store(name, tile, patch.b, h, patch.token, patch.column, where=there)
    return kernel


def _upstream(patch: _Patch, h: Tile, token: Tile, column: Tile) -> Tile:
    """Zero for padding and for keys before every window, where the reader's slopes may be NaN."""
    return patch.workspaces.load(f"{patch.role}_gradient", patch.b, h, token, column).to(patch.variant.dtype)


def _scatter(patch: _Patch, h: Tile, there: Tile, wanted: Collection[str]) -> None:
    tile, gradient = patch.read(patch.b, h, patch.token, patch.column), _upstream(patch, h, patch.token, patch.column)
    counted = (gradient != 0) & there
    scatter(Pullback([tile], [gradient]), wanted, patch.variant.request, lambda g: dsl.where(counted, g, 0))


def _gathered(patch: _Patch, h: Tile) -> Tile:
    """The gradient of the tensor itself. Each element traces the reader again at every result that may load it."""
    terms = [dsl.full(0, patch.variant.dtype, *patch.axes)]
    for down, across in patch.shifts or ():
        token, column = patch.token - down, patch.column - across
        inside = (token >= 0) & (column >= 0) & (column < patch.size)
        token = dsl.maximum(token, 0) if down > 0 else token
        column = dsl.where((column >= 0) & (column < patch.size), column, patch.column) if across else column
        tile, gradient = patch.read(patch.b, h, token, column), _upstream(patch, h, token, column)
        loads = []
        for away, at, value in patch.loads(patch.b, tile, token):
            beside = dsl.column_shifts(at, patch.column, patch.size)
            assert away is not None and beside is not None, "the survey knew every load's shift"
            loads += [(at, value)] if away == down and 0 in beside else []
        for (at, _), slope in zip(loads, dsl.vjp([tile], [gradient], [value for _, value in loads]), strict=True):
            if slope is not None:
                terms.append(dsl.where(inside & (at == patch.column) & (gradient != 0), slope, 0))
    return functools.reduce(operator.add, terms)
