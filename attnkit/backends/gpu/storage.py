"""A tile in one unit's registers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from attnkit.backends.gpu.dialect import C_TYPES, HALVES
from attnkit.backends.gpu.indices import Counter, Index
from attnkit.layout import Axis
from attnkit.targets import DType


@attrs.frozen
class Storage:
    """A flat array, row-major over the axes' registers. 16-bit floats lie two to a word along the last axis."""

    name: str
    dtype: DType
    axes: tuple[Axis, ...]

    @property
    def packed(self) -> bool:
        return self.dtype in HALVES

    @property
    def counts(self) -> list[int]:
        """Array entries along each axis."""
        counts = [axis.registers for axis in self.axes]
        return [*counts[:-1], (counts[-1] + 1) // 2] if self.packed and counts else counts

    @property
    def length(self) -> int:
        return math.prod(self.counts)

    def declaration(self, zeroed: bool = False) -> str:
        kind = "u32" if self.packed else C_TYPES[self.dtype]
        return f"{kind} {self.name}{f'[{self.length}]' if self.axes else ''}{' = {}' if zeroed else ''};"

    def stride(self, axis: Axis) -> int:
        """Array entries between consecutive registers of an axis."""
        return math.prod(self.counts[[each.name for each in self.axes].index(axis.name) + 1 :])

    def entry(self, index: Index) -> str:
        """The array entry that holds an element."""
        return f"{self.name}[{self.position(index)}]" if self.axes else self.name

    def position(self, index: Index) -> str:
        """That entry's place in the array."""
        terms, offset = [], 0
        for axis in self.axes:
            counter, stride = index[axis.name], self.stride(axis)
            if self.packed and axis is self.axes[-1]:
                if counter.variable and counter.scale % 2:
                    terms.append(f"{counter} / 2")
                    continue
                counter = Counter(counter.offset // 2, counter.variable, counter.scale // 2)
            offset += counter.offset * stride
            if counter.variable:
                factor = counter.scale * stride
                terms.append(f"{factor} * {counter.variable}" if factor > 1 else counter.variable)
        return " + ".join([*terms, str(offset)] if offset or not terms else terms)

    def half(self, index: Index) -> str:
        """Which half of its word holds a packed element."""
        counter = index[self.axes[-1].name] if self.axes else Counter()
        return f"{counter} % 2" if counter.variable and counter.scale % 2 else str(counter.offset % 2)

    def is_word(self, low: Index, high: Index) -> bool:
        """Whether two packed elements are one word as it stands."""
        return self.entry(low) == self.entry(high) and (self.half(low), self.half(high)) == ("0", "1")

    def unpack(self, indices: Sequence[Index], value: str) -> list[str]:
        """Statements that put the elements of a value from memory in their registers.

        Halves that do not arrive as whole words are ORed in, so the array must start zeroed.
        """
        size = len(indices) * self.dtype.bytes
        words = [f"{value}.{field}" for field in "xyzw"[: size // 4]] if size > 4 and len(indices) > 1 else [value]
        if self.dtype.bytes == 1 and len(indices) > 1:
            words = [f"({words[number // 4]} >> {number % 4 * 8})" for number in range(len(indices))]
        if not self.packed:
            convert = "ak_float({})" if self.dtype is DType.float32 else f"({C_TYPES[self.dtype]}){{}}"
            return [f"{self.entry(i)} = {convert.format(word)};" for i, word in zip(indices, words, strict=True)]
        statements = []
        for number, word in enumerate(words):
            pair = indices[2 * number : 2 * number + 2]
            if len(pair) == 2 and self.is_word(*pair):
                statements.append(f"{self.entry(pair[0])} = {word};")
            else:
                parts = [word] if len(pair) == 1 else [f"({word} & 0xffff)", f"({word} >> 16)"]
                statements += [
                    f"{self.entry(i)} |= (u32){part} << 16 * ({self.half(i)});"
                    for i, part in zip(pair, parts, strict=True)
                ]
        return statements

    def needs_zeroing(self, axis: Axis | None, width: int) -> bool:
        """Whether `unpack` will OR, given runs of `width` along `axis`."""
        return self.packed and (width == 1 or axis != self.axes[-1])
