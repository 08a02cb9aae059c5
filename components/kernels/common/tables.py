"""How scores read a table that both tokens index.

With few classes of column, a row reads its entries for all, and each score chooses. Any other table is read as one flat
row, at a row's offset plus a column's. A dimension whose index is such a sum, and may be negative, is laid out twice.
So no score wraps or clamps its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from attnkit import dsl
from attnkit.components.kernels.common.passes import FLAT
from attnkit.dsl import Lookup, Tile
from attnkit.layout import Axis
from attnkit.targets import DType


def is_filled(tensor: dsl.Tensor) -> Tile:
    """Whether it has an element to read."""
    return functools.reduce(dsl.minimum, map(tensor.size, range(tensor.ndim))) > 0


def has_few_classes(trace: Callable[[], object], rows: Axis, columns: Axis) -> Tile | None:
    """Whether `by_class` can serve all the lookups of a column's class that are traced; None if there are none."""
    found: list[tuple[dsl.Tensor, int]] = []

    def note(lookup: Lookup) -> None:
        if (dim := dsl.Terms(rows, columns).class_dim(lookup.positions)) is not None:
            found.append((lookup.tensor, dim))

    with dsl.discarded(), dsl.serving_lookups(note):
        trace()
    return functools.reduce(dsl.maximum, (tensor.size(dim) for tensor, dim in found)) <= dsl.CLASSES if found else None


def by_class(lookup: Lookup, rows: Axis, columns: Axis) -> Tile | None:
    """The values of such a lookup; None for any other."""
    tensor, positions = lookup
    if (dim := dsl.Terms(rows, columns).class_dim(positions)) is None:
        return None
    filled = is_filled(tensor)
    places = (dsl.nonnegative(dsl.minimum(each, tensor.size(dim) - 1)) for each in range(dsl.CLASSES))
    choices = [tensor.load(*positions[:dim], place, *positions[dim + 1 :], where=filled) for place in places]
    for bit in range(dsl.CLASSES.bit_length() - 1):
        odd = positions[dim] & 1 << bit != 0
        choices = [dsl.where(odd, b, a) for a, b in zip(choices[::2], choices[1::2], strict=True)]
    return choices[0]


def from_table(lookup: Lookup, rows: Axis, columns: Axis) -> Tile | None:
    """The values of a lookup that varies with each score, or would if tiles were not aligned; None for any other."""
    analysis = dsl.Terms(rows, columns)
    freely = analysis.vary_freely(lookup.positions)
    if not (freely or any(map(analysis.is_in_squares, lookup.positions))):
        return None
    # A tensor that has a slice for each token is too large to lay out twice.
    small = not any(map(analysis.is_linear, lookup.written))
    stride, terms, twice, clamps = dsl.full(1, DType.uint32), list[Tile](), "", False
    for dim, position in reversed([*enumerate(lookup.positions)]):
        size, parts = lookup.tensor.size(dim).to(DType.uint32), dsl.sides(position) if freely else None
        doubles = parts is not None and dsl.may_wrap(position)
        if parts is None or (doubles and not small):
            parts, doubles = [position.to(DType.uint32)], False
        terms += [part * stride for part in [*parts, *[size] * doubles]]
        stride, twice, clamps = stride * size * (1 + doubles), f"{1 + doubles}{twice}", clamps or len(parts) > 1
    offset = dsl.minimum(dsl.summed(terms), stride - 1) if clamps else dsl.summed(terms)
    flat = dsl.Tensor(f"{FLAT}{twice}_{lookup.tensor.name}", lookup.tensor.dtype, [None], unit_stride=True)
    return flat.load(dsl.nonnegative(offset.to(DType.int32)))
