"""A table that both tokens index is read as one flat row, at the sum of a row's offset and a column's.

A dimension whose index is such a sum, and may be negative, is laid out twice. So no score wraps or clamps its own.
"""

from __future__ import annotations

from attnkit import dsl
from attnkit.components.kernels.common.passes import FLAT
from attnkit.dsl import Lookup, Tile
from attnkit.layout import Axis
from attnkit.targets import DType


def from_table(lookup: Lookup, rows: Axis, columns: Axis) -> Tile | None:
    """The values of a lookup that varies with each score of a tile; None for any other."""
    analysis = dsl.Terms(rows, columns)
    if not analysis.vary_freely(lookup.positions):
        return None
    # A tensor that has a slice for each token is too large to lay out twice.
    small = not any(map(analysis.is_linear, lookup.written))
    stride, terms, twice, clamps = dsl.full(1, DType.uint32), list[Tile](), "", False
    for dim, position in reversed([*enumerate(lookup.positions)]):
        size, parts = lookup.tensor.size(dim).to(DType.uint32), dsl.sides(position)
        doubles = parts is not None and dsl.may_wrap(position)
        if parts is None or (doubles and not small):
            parts, doubles = [position.to(DType.uint32)], False
        terms += [part * stride for part in [*parts, *[size] * doubles]]
        stride, twice, clamps = stride * size * (1 + doubles), f"{1 + doubles}{twice}", clamps or len(parts) > 1
    offset = dsl.minimum(dsl.summed(terms), stride - 1) if clamps else dsl.summed(terms)
    flat = dsl.Tensor(f"{FLAT}{twice}_{lookup.tensor.name}", lookup.tensor.dtype, [None], unit_stride=True)
    return flat.load(dsl.nonnegative(offset.to(DType.int32)))
