"""Who holds which element of a tile.

A layout belongs to an axis, not to a tile: a tile is a set of axes, so a row vector and the matrix that it
scales agree by sharing one `Axis`. Units that no digit of a tile tells apart hold copies.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator
from typing import Any

import attrs

from attnkit._errors import InvalidConfig


class Owner(enum.Enum):
    """What a digit of a coordinate selects."""

    REGISTER = "register"
    LANE = "lane"
    PLANE = "plane"


@attrs.frozen(cache_hash=True)
class Digit:
    """One digit of a mixed-radix coordinate. For a lane or a plane it is `index // step % size`."""

    owner: Owner
    size: int
    step: int = 1

    def __str__(self) -> str:
        return f"{self.owner.value}({self.size}" + (f", step={self.step})" if self.step > 1 else ")")


def register(size: int) -> Digit:
    """A digit that counts through one unit's registers."""
    return Digit(Owner.REGISTER, size)


def lane(size: int, step: int = 1) -> Digit:
    """A digit that is `lane // step % size`."""
    return Digit(Owner.LANE, size, step)


def plane(size: int, step: int = 1) -> Digit:
    """A digit that is `plane // step % size`."""
    return Digit(Owner.PLANE, size, step)


def _canonical(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    """Drop and merge digits, so that equivalent layouts compare equal."""
    merged: list[Digit] = []
    for digit in digits:
        if digit.size < 1 or digit.step < 1:
            raise InvalidConfig(f"a digit's size and step must be at least 1; got {digit!r}.")
        if digit.size == 1:
            continue
        last = merged[-1] if merged else None
        if last and last.owner is digit.owner and (last.owner is Owner.REGISTER or last.step * last.size == digit.step):
            merged[-1] = Digit(last.owner, last.size * digit.size, last.step)
        else:
            merged.append(digit)
    return tuple(merged)


@attrs.frozen(cache_hash=True)
class Axis:
    """A named axis and its digits, least significant first."""

    name: str
    digits: tuple[Digit, ...] = attrs.field(converter=_canonical)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return math.prod(digit.size for digit in self.digits)

    @property
    def registers(self) -> int:
        """The number of coordinates that one unit holds."""
        return math.prod(digit.size for digit in self.owned_by(Owner.REGISTER))

    @property
    def plane_run(self) -> int:
        """The number of consecutive coordinates that one plane holds."""
        return next((stride for digit, stride in self.strides() if digit.owner is Owner.PLANE), self.size)

    def owned_by(self, *owners: Owner) -> tuple[Digit, ...]:
        """The digits that have one of these owners."""
        return tuple(digit for digit in self.digits if digit.owner in owners)

    def strides(self) -> Iterator[tuple[Digit, int]]:
        """Each digit, with what one count of it adds to the coordinate."""
        stride = 1
        for digit in self.digits:
            yield digit, stride
            stride *= digit.size

    def coordinate(self, register: Any = 0, lane: Any = 0, plane: Any = 0) -> Any:
        """The coordinate that a unit holds in a register. Takes integers or arrays."""
        total, below = 0 * (register + lane + plane), 1
        for digit, stride in self.strides():
            if digit.owner is Owner.REGISTER:
                total = total + register // below % digit.size * stride
                below *= digit.size
            else:
                total = total + (lane if digit.owner is Owner.LANE else plane) // digit.step % digit.size * stride
        return total

    def without(self, *owners: Owner) -> Axis:
        """What is left once the digits of these owners have been reduced."""
        return Axis(self.name, (digit for digit in self.digits if digit.owner not in owners))

    def split(self, size: int) -> tuple[tuple[Digit, ...], tuple[Digit, ...]]:
        """The digits that count within runs of `size` coordinates, and those that count the runs."""
        left = size
        for index, digit in enumerate(self.digits):
            if left % digit.size == 0:
                left //= digit.size
            elif digit.size % left == 0:
                step = 1 if digit.owner is Owner.REGISTER else digit.step * left
                low, high = Digit(digit.owner, left, digit.step), Digit(digit.owner, digit.size // left, step)
                return _canonical((*self.digits[:index], low)), _canonical((high, *self.digits[index + 1 :]))
            else:
                break
        else:
            if left == 1:
                return self.digits, ()
        raise InvalidConfig(f"{self} does not split into runs of {size}.")

    def __str__(self) -> str:
        terms = [f"{stride}*{digit}" if stride > 1 else str(digit) for digit, stride in self.strides()]
        return f"{self.name} = {' + '.join(terms) or '0'}"
