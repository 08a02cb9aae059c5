"""Rounds tiles to 8-bit codes, and the reader that has the attention kernel do so for its queries."""

import math
from collections.abc import Callable
from typing import ClassVar, Literal, get_args

import attrs

from attnkit import dsl
from attnkit.blueprint import register
from attnkit.components._validators import one_of
from attnkit.components.readers import float8
from attnkit.dsl import Tile
from attnkit.layout import Axis
from attnkit.targets import DType

_Format = Literal["int8", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]
_SMALLEST_SCALE = 2.0**-126
"""The inverse of a smaller one would overflow, so those codes are zero."""
_WHOLE = 1.5 * 2.0**23
"""In a sum with this the last place is worth 1, so the adder rounds to a whole number, and the low byte is its code."""
_INFINITY = 0x7F800000


@register("reader", "quantise")
@attrs.frozen
class Quantise:
    """Have the kernel round its queries to 8 bits, with a scale for each, where they can then multiply the keys' codes.

    Anywhere else it changes nothing.
    """

    format: _Format = attrs.field(default="int8", validator=one_of(*get_args(_Format)))
    """That of the keys."""
    verbatim: ClassVar[bool] = True

    @property
    def rounds_to(self) -> str:
        return self.format

    def __call__(self, load: Callable[[Tile, Tile], Tile], b: Tile, h: Tile, token: Tile, column: Tile) -> Tile:
        return load(token, column)


def magnitude(values: Tile) -> Tile:
    """The bits of each float32 but for its sign. They compare as sizes do, and a NaN is the largest."""
    return dsl.bitcast(values, DType.int32) & 0x7FFFFFFF


def scale_for(magnitudes: Tile, dtype: DType, *axes: Axis) -> Tile:
    """What makes the largest along these axes the largest code. If that is not finite, it is infinite."""
    for axis in axes:
        magnitudes = dsl.reduce_max(magnitudes, axis)
    return dsl.bitcast(dsl.minimum(magnitudes, _INFINITY), DType.float32) / _largest_code(dtype)


def encode(values: Tile, scale: Tile, dtype: DType) -> Tile:
    """The nearest codes, as int8 if the target cannot round to `dtype`. Under an infinite scale they are zero."""
    scaled = dsl.where((scale >= _SMALLEST_SCALE) & (scale < math.inf), values * (1 / scale), 0)
    if not dtype.float8:
        return dsl.bitcast(scaled + _WHOLE, DType.int32).to(dtype)
    if not dsl.target().multiplies(dtype):
        return float8.encode(scaled, dtype.name)
    return dsl.minimum(dsl.maximum(scaled, -_largest_code(dtype)), _largest_code(dtype)).to(dtype)


def rounded(values: Tile, columns: Axis, dtype: DType) -> tuple[Tile, Tile]:
    """A tile's codes, and a scale for each row."""
    values = values.to(DType.float32)
    scale = scale_for(magnitude(values), dtype, columns)
    return encode(values, scale, dtype), scale


def _largest_code(dtype: DType) -> float:
    return dtype.float8.largest if dtype.float8 else 127.0
