"""Tracing a kernel, and what it can ask about its launch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Literal

from attnkit.dsl import ir
from attnkit.dsl.builder import building, current, fail
from attnkit.dsl.functions import Value
from attnkit.dsl.hoisting import hoist_terms
from attnkit.dsl.passes import remove_dead_code
from attnkit.dsl.tile import Tile, node_of
from attnkit.targets import DType, Feature, Target

_ON_HOST = ir.ELEMENTWISE | {"const", "scalar", "size", "processors"}


@contextlib.contextmanager
def kernel(
    name: str,
    target: Target,
    planes: int,
    *,
    resident_cubes: int = 1,
    half_precision: bool = False,
    flushes: bool = False,
    overlap: Literal["leads", "follows", "both"] | None = None,
) -> Iterator[ir.Kernel]:
    """Trace the block into a kernel whose cubes have `planes` planes. The result is opaque.

    `resident_cubes` should fit on a compute unit together. `half_precision` says that results end in 16 bits, so
    that functions of scores may use the hardware's 11-bit approximations. A kernel that "follows" one that
    "leads" is launched while that still runs, and waits for it on the chip.
    `flushes` lets a result below the smallest normal number be zero.
    """
    traced = ir.Kernel(
        name,
        target,
        planes,
        resident_cubes=resident_cubes,
        half_precision=half_precision,
        flushes=flushes,
        overlap=overlap,
    )
    with building(traced) as builder:
        yield traced
        if len(builder.blocks) > 1:
            raise fail("a dsl.loop was left by break or return. Guard its body with dsl.when instead.")
        if traced.cubes is None:
            launch(1)
        if builder.hoistable:
            remove_dead_code(traced)
            hoist_terms(traced)
    remove_dead_code(traced)


def launch(cubes: Value) -> None:
    """Say how many cubes run the kernel, in terms of sizes, scalars and `processors`."""
    node = node_of(cubes, DType.int64)
    if any(each.op not in _ON_HOST for each in ir.ancestors([node])):
        raise fail("the number of cubes may depend only on sizes, scalars and the number of processors.")
    current().kernel.cubes = node


def wait_for_leader() -> None:
    """In a kernel that "follows", wait here instead of at the start. Some cube must come to such a wait.

    Before it, a cube may read only what the leader does not write, and the leader must itself have waited.
    """
    if Feature.OVERLAPPED_LAUNCH in current().kernel.target.features:
        current().emit("hint", kind="wait_for_leader")


def scalar(name: str, dtype: DType, *, low: float = -math.inf, high: float = math.inf) -> Tile:
    """A number of 32 or 64 bits that is given at launch, and promised to lie within these bounds."""
    return Tile(current().emit("scalar", (), dtype, name=name, bounds=(low, high)))


def cube_index() -> Tile:
    """Which cube this is."""
    return Tile(current().emit("cube_index", (), DType.int32))


def cube_count() -> Tile:
    """How many cubes were launched."""
    return Tile(current().emit("cube_count", (), DType.int32))


def processors() -> Tile:
    """The device's compute units, or the CPU's threads."""
    return Tile(current().emit("processors", (), DType.int32))


def target() -> Target:
    """The target of the kernel being traced."""
    return current().kernel.target
