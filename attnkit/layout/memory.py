"""Where each element of a tile lies in shared memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import attrs


@attrs.frozen
class MemoryDigit:
    """Adds `coordinate // unit % size * stride` elements to an offset."""

    axis: str
    size: int
    stride: int
    unit: int = 1


@attrs.frozen
class Swizzle:
    """XORs `bits` bits of an element offset, from bit `base` up, with the bits that lie `shift` above them."""

    base: int
    bits: int
    shift: int

    @property
    def mask(self) -> int:
        """The bits that change."""
        return ((1 << self.bits) - 1) << self.base


@attrs.frozen(cache_hash=True)
class MemoryLayout:
    """Strides, padding and a swizzle. Digits are listed from the fastest to the slowest."""

    digits: tuple[MemoryDigit, ...]
    swizzle: Swizzle | None = None
    split: bool = False
    """Whether float32 lies as three such tiles, of bfloat16 terms that add up to it. Only products read it."""

    @classmethod
    def rows(cls, rows: tuple[str, int], columns: tuple[str, int], padding: int = 0) -> MemoryLayout:
        """Row-major storage of (name, size) axes, with `padding` unused elements after each row."""
        return cls((MemoryDigit(*columns, stride=1), MemoryDigit(*rows, stride=columns[1] + padding)))

    @classmethod
    def panels(cls, rows: tuple[str, int], columns: tuple[str, int], width: int, chunk: int) -> MemoryLayout:
        """Row-major panels of `width` columns, whose chunks of `chunk` elements are swizzled by row."""
        digits = (
            MemoryDigit(columns[0], width, stride=1),
            MemoryDigit(*rows, stride=width),
            MemoryDigit(columns[0], columns[1] // width, stride=width * rows[1], unit=width),
        )
        return cls(digits, Swizzle(chunk.bit_length() - 1, (width // chunk).bit_length() - 1, 3))

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis, fastest first."""
        return {d.axis: math.prod(e.size for e in self.digits if e.axis == d.axis) for d in self.digits}

    @property
    def elements(self) -> int:
        """The elements occupied, padding included."""
        return max((digit.size * digit.stride for digit in self.digits), default=1)

    def offset(self, coordinates: Mapping[str, Any]) -> Any:
        """The element offset of a position. Takes integers or arrays."""
        offset = sum(coordinates[d.axis] // d.unit % d.size * d.stride for d in self.digits)
        return offset ^ (offset >> self.swizzle.shift & self.swizzle.mask) if self.swizzle else offset
