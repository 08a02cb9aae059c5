"""The kernel that turns lists of selected blocks into a block mask."""

from collections.abc import Iterator

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.layout import Axis, lane
from attnkit.targets import DType, Target
from attnkit.traits import SPOILT


def mark_blocks_kernel(target: Target, dtype: DType) -> dsl.Kernel:
    """One plane marks one row of a mask that starts empty. A bad list spoils the whole row."""
    with dsl.kernel("mark_blocks", target, 1) as kernel:
        indices, counts = dsl.Tensor("indices", dtype, [None] * 2), dsl.Tensor("counts", dtype, [None])
        marks, row = dsl.Tensor("marks", DType.uint8, [None] * 2, writable=True), dsl.cube_index()
        dsl.launch(marks.size(0))
        count, places = counts.load(row), Axis("place", [lane(target.plane_size)])
        dsl.check((count >= 0) & (count <= indices.size(1)), "counts: one is negative, or longer than its list.")
        count = dsl.minimum(dsl.maximum(count, 0), indices.size(1)).to(DType.int32)

        def blocks() -> Iterator[tuple[Tile, Tile, Tile]]:
            for first in dsl.loop(0, count, places.size):
                listed = first + dsl.iota(places) < count
                block = indices.load(row, first + dsl.iota(places), where=listed)
                yield block, listed, (block >= 0) & (block < marks.size(1))

        for _, listed, inside in blocks():
            dsl.check(inside | ~listed, "indices: a block is out of range. Each lies from 0 to key_blocks - 1.")
        with dsl.when(failed := dsl.failed(), rare=True):
            for first in dsl.loop(0, marks.size(1), places.size):
                marks.store(SPOILT, row, first + dsl.iota(places), bounded=(1,))
        with dsl.when(~failed):
            for block, listed, inside in blocks():
                marks.store(1, row, dsl.where(inside, block, 0), where=listed & inside)
    return kernel
