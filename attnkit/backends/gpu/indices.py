"""Register indices and unit coordinates, as C expressions."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from attnkit.backends.gpu.code import Code
from attnkit.layout import Axis, Digit, Owner


class Counter(NamedTuple):
    """`scale * variable + offset`, or just the offset where there is no variable."""

    offset: int = 0
    variable: str = ""
    scale: int = 1

    def plus(self, offset: int) -> Counter:
        return self._replace(offset=self.offset + offset)

    def __str__(self) -> str:
        if not self.variable:
            return str(self.offset)
        term = self.variable if self.scale == 1 else f"{self.scale} * {self.variable}"
        return f"({term} + {self.offset})" if self.offset else term if self.scale == 1 else f"({term})"


Index = Mapping[str, Counter]
"""Which register, along each axis."""


def digit_text(value: str, below: int, size: int, stride: int, limit: int) -> str:
    """`value / below % size * stride` for a value under `limit`, without the steps that do nothing."""
    text = value + (f" / {below}" if below > 1 else "") + (f" % {size}" if below * size < limit else "")
    return text + (f" * {stride}" if stride != 1 else "")


def register_part(axis: Axis, counter: Counter) -> str:
    """What the register adds to a coordinate."""
    if not counter.variable:
        return str(axis.coordinate(counter.offset))
    terms, below = [], 1
    for digit, stride in axis.strides():
        if digit.owner is Owner.REGISTER:
            terms.append(digit_text(str(counter), below, digit.size, stride, axis.registers))
            below *= digit.size
    return " + ".join(terms) or "0"


class UnitPart(NamedTuple):
    """What the lane and the plane add to a coordinate: digits, each with its stride."""

    terms: tuple[tuple[Digit, int], ...]

    @classmethod
    def of(cls, axis: Axis, owners: Sequence[Owner] = (Owner.LANE, Owner.PLANE)) -> UnitPart:
        return cls(tuple((digit, stride) for digit, stride in axis.strides() if digit.owner in owners))

    def value(self, lane: Any, plane: Any) -> Any:
        parts = ((lane if d.owner is Owner.LANE else plane) // d.step % d.size * stride for d, stride in self.terms)
        return sum(parts, 0 * lane)

    def text(self, code: Code, name: str) -> str:
        terms = [digit_text(d.owner.value, d.step, d.size, stride, 1 << 30) for d, stride in self.terms]
        return code.constant(f"unit_{name}", " + ".join(terms)) if terms else "0"


@contextlib.contextmanager
def each_register(code: Code, axes: Sequence[Axis], steps: Mapping[str, int] | None = None) -> Iterator[Index]:
    """Unrolled loops over the registers of these axes, `steps[name]` at a time."""
    index = {}
    with contextlib.ExitStack() as loops:
        for variable, axis in zip("ijklmn", axes, strict=False):
            step = (steps or {}).get(axis.name, 1)
            covered = code.registers(axis)
            count = -(-len(covered) // step)
            index[axis.name] = Counter(covered.start, variable, step) if count > 1 else Counter(covered.start)
            if count > 1:
                loops.enter_context(
                    code.block(f"AK_UNROLL for (int {variable} = 0; {variable} < {count}; {variable}++)")
                )
        yield index


def shifted(index: Index, axis: Axis, count: int) -> list[Index]:
    """`count` consecutive registers along an axis."""
    return [{**index, axis.name: index[axis.name].plus(offset)} for offset in range(count)]


def first_copy(axes: Sequence[Axis], lanes: int, planes: int) -> list[str]:
    """Conditions that single out one of the units that hold the same elements."""
    conditions = []
    for owner, total in ((Owner.LANE, lanes), (Owner.PLANE, planes)):
        reached = 1
        for digit in sorted((d for axis in axes for d in axis.owned_by(owner)), key=lambda d: d.step):
            if digit.step > reached:
                conditions.append(f"{digit_text(owner.value, reached, digit.step // reached, 1, total)} == 0")
            reached = digit.step * digit.size
        if reached < total:
            conditions.append(f"{owner.value} < {reached}")
    return conditions
