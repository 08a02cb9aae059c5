"""Layouts that every kind of stage derives from its tile and its partitioner."""

import math
from collections.abc import Callable

import attrs

from attnkit import dsl
from attnkit.dsl import Tile
from attnkit.layout import Axis, MemoryLayout, Owner, Swizzle, register, spread
from attnkit.targets import DType
from attnkit.traits import PartitionConfig, Request, Stream, TileConfig, Tiling


def elements(tiling: Tiling, axis: str) -> int:
    """The elements of one partition along an axis of `Sizes`."""
    return int(getattr(tiling.tile, axis) * getattr(tiling.partition, axis))


def multiplied(request: Request, tile: TileConfig, padded: int, columns: int) -> int:
    """How many of a head's `padded` columns its products cover. A warpgroup's can stop halfway through a panel."""
    halves = tile.planes > 1 and all(request.dtype(role).bytes == 2 for role in ("key", "value"))
    return padded - 16 if halves and columns <= padded - 16 and not request.signature.shared_values else padded


def held_axis(name: str, tile: TileConfig, partitions: PartitionConfig, tiling: Tiling) -> Axis:
    """The rows of a stage: those of a tile, the tiles of a partition, then the partitions.

    Partitions that lanes own are interleaved instead, so that neighbouring lanes have neighbouring rows.
    """
    owners = Axis(name, partitions.owners)
    lanes, others = owners.owned_by(Owner.LANE), owners.without(Owner.LANE).digits
    return Axis(name, [*tile.rows, *lanes, register(tiling.partition.seq_q or 1), *others])


def extent(axis: Axis) -> tuple[str, int]:
    """An axis without its layout."""
    return axis.name, axis.size


def held_layout(tile: TileConfig, tokens: tuple[str, int], depth: tuple[str, int], dtype: DType) -> MemoryLayout:
    """How the held operand of `project` lies. It is split as it is read, since its terms would take more room."""
    layout = tile.project_memory(tokens, depth, dtype)
    if layout.split:
        return attrs.evolve(MemoryLayout.panels(tokens, depth, 32, 8), swizzle=Swizzle(3, 2, 2))
    return layout


def pick(tile: Tile, axis: Axis, index: int) -> Tile:
    """One slice along an axis of registers. Adding -0.0 changes nothing, so compilers drop the rest, loads and all."""
    return dsl.reduce_sum(dsl.where(dsl.iota(axis) == index, tile, -0.0 if tile.dtype.is_float else 0), axis)


def exit_stream(name: str, dtype: DType, rows: Axis, columns: Axis) -> Stream:
    """The buffer through which `store_coalesced` passes a result."""
    chunk = 16 // dtype.bytes
    layout = MemoryLayout.rows(extent(rows), extent(columns), padding=chunk)
    if columns.size % (8 * chunk) == 0:  # a swizzle does the padding's work, in no space
        layout = MemoryLayout.panels(extent(rows), extent(columns), 8 * chunk, chunk)
    return Stream(name=name, dtype=dtype, tokens=extent(rows), columns=extent(columns), layout=layout, held=True)


def store_coalesced(buffer: dsl.SharedBuffer, tile: Tile, store: Callable[[Tile, Axis, Axis], None]) -> None:
    """Deal each plane's own rows out again, so that its lanes store whole lines of global memory."""
    (rows, columns), memory = tile.axes, buffer[0]
    run = rows.plane_run
    lanes, vector = dsl.target().plane_size, 16 // memory.dtype.bytes
    within, columns = spread((rows.name, run), extent(columns), planes=1, lanes=lanes, vector=vector)
    rows = Axis(rows.name, [*within.digits, *rows.split(run)[1]])
    dsl.barrier(plane_only=True)
    memory.store(tile)
    dsl.barrier(plane_only=True)
    store(memory.load(rows, columns), rows, columns)


def pair_streams(request: Request, queries: Axis, keys: Axis) -> tuple[Stream, ...]:
    """The streams of the signature's `pairs`. Their tokens are queries, and their columns keys."""
    streams = []
    for name, dtype in zip(request.signature.pair_streams, request.signature.pairs, strict=True):
        width = math.gcd(keys.size, 128 // dtype.bytes)
        layout = MemoryLayout.panels(extent(queries), extent(keys), width, 16 // dtype.bytes)
        streams.append(Stream(name=name, dtype=dtype, tokens=extent(queries), columns=extent(keys), layout=layout))
    return tuple(streams)
