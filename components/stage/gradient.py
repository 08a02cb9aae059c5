"""The standard stage of the backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

import attrs

from attnkit import layout
from attnkit.blueprint import register
from attnkit.components._validators import flag, one_of
from attnkit.components.stage.attention import Place
from attnkit.components.stage.layouts import (
    elements,
    exit_stream,
    extent,
    held_axis,
    held_layout,
    multiplied,
    pair_streams,
)
from attnkit.components.tile import banked
from attnkit.layout import Axis, MemoryLayout, Owner
from attnkit.targets import DType, Feature
from attnkit.traits import (
    GradientConfig,
    InvalidConfig,
    PartitionConfig,
    Pass,
    Request,
    Stream,
    StreamedGradient,
    TileConfig,
    Tiling,
)

PARTNERS = {"query": "key", "key": "query", "value": "gradient"}
"""What each gradient's product reads, beside the scores' gradient or, for the values, the weights."""


@register("stage", "gradient")
@attrs.frozen(kw_only=True)
class GradientStage:
    """Hold keys still for dK and dV. dQ comes from the same kernel, or from one that holds queries still."""

    held: Place = attrs.field(default="registers", validator=one_of("registers", "shared"))
    """Where the held tokens stay."""
    output: Place = attrs.field(default="registers", validator=one_of("registers", "shared"))
    """Where their gradients are stored from."""
    pairs: Place = attrs.field(default="registers", validator=one_of("registers", "shared"))
    """Where the tiles of a dense bias, or of any such tensor of the scores, are copied to."""
    fused: bool = attrs.field(default=False, validator=flag)
    """Add up dQ atomically while keys are held: five products, not seven. Reproducible gradients rule it out."""
    chores: bool = attrs.field(default=False, validator=flag)
    """Have a fused kernel's jobs also prepare later heads' rows and round earlier heads' dQ. It applies on sm_90, to a
    `Grid` of `ProducerConsumer` cubes with no reader or writer."""
    split: bool = attrs.field(default=False, validator=flag)
    """Find dK and dV in a kernel each, where both would not fit in registers."""
    value_planes: int = attrs.field(default=1, validator=one_of(1, 2, 4, 8))
    """How many planes, or warpgroups, divide the columns of each partition's gradients. They all compute its scores."""

    def passes(self, request: Request, gradients: frozenset[str], inputs: bool, ordered: bool) -> Sequence[Pass]:
        of_queries, of_keys = gradients & {"query"}, gradients - {"query"}
        if ordered:
            # Fields are carried by the scores' gradient, so it is traced even where dV alone is wanted.
            last = Pass(keys_held=False, kept=of_queries, added=of_keys, inputs=inputs or gradients == {"value"})
            return [Pass(keys_held=False, delta_pass=True), last]
        selected, selection = request.signature.selected, request.signature.selection
        if selected and 4 * selection.block < min(selection.heads, 16):  # less to add than its listers would bring
            return [Pass(keys_held=False, kept=of_queries, added=of_keys, inputs=inputs)]
        groups = [frozenset({name}) for name in sorted(of_keys)] if self.split else [of_keys] if of_keys else []
        passes = [Pass(keys_held=True, kept=group) for group in groups]
        # A query's few heads would read its blocks for longer than adding to their dQ takes.
        fused = selection.block >= 8 * selection.heads if selected else self.fused
        if fused and "key" in gradients and not request.deterministic:
            passes[0] = attrs.evolve(passes[0], added=of_queries, inputs=inputs)
        elif of_queries or inputs:
            passes.append(Pass(keys_held=False, kept=of_queries, inputs=inputs))
        return passes

    def expand_config(
        self,
        request: Request,
        work: Pass,
        tile: TileConfig,
        partitions: PartitionConfig,
        tiling: Tiling,
        verbatim: frozenset[str],
        fields: int,
    ) -> GradientConfig:
        dtype, order = request.dtype("key"), -1 if work.keys_held else 1
        held_name, streamed_name = ("query", "key")[::order]
        held = held_axis(held_name, tile, partitions, tiling)
        streamed = tile.columns(streamed_name, elements(tiling, "seq_kv"))
        # One name for both, so that gradients of one size can leave through one buffer.
        head, value = (("column", elements(tiling, name)) for name in ("head_dim", "val_dim"))
        columns = {"query": head, "key": head, "value": value, "gradient": value}
        held_pair, streamed_pair = (("query", "gradient"), ("key", "value"))[::order]
        streams: dict[str, Stream] = {}
        transposed = _transposes(request, work, tile, held)
        lay_out = _transposed_gradient if transposed else streamed_gradient
        added = {name: lay_out(request, tile, held, streamed, columns[name], name) for name in work.added}

        def add(tensor: str, across: bool) -> None:
            tokens = extent(held if tensor in held_pair else streamed)
            placed = (tile.combine_memory if across else tile.project_memory)(tokens, columns[tensor], dtype)
            if tensor == "key" and "query" in added and tile.planes > 1:
                # A warpgroup's share of dQ's columns must not cross from the middle of one panel into the next.
                share, panel = added["query"].width.without(Owner.PLANE).size, placed.digits[0].size
                if share > panel and not placed.split:
                    placed = MemoryLayout.panels(tokens, head, gcd(share, panel), 16 // dtype.bytes)
            if tensor in held_pair and not across:
                placed = held_layout(tile, tokens, columns[tensor], dtype)
            if tensor not in streams or streams[tensor].layout != placed:
                name = f"{tensor}_across" if across else tensor
                streams[name] = Stream(
                    name=name,
                    dtype=dtype,
                    tokens=tokens,
                    columns=columns[tensor],
                    layout=placed,
                    held=tensor in held_pair,
                    verbatim=tensor in verbatim | {"gradient"} and dtype is request.signature.dtype,
                )

        for index in range(1 + work.needs_score_gradient):
            add(streamed_pair[index], across=False)
            if self.held == "shared":
                add(held_pair[index], across=False)
        if work.keys_held and fields:
            shape = ("field", fields), extent(streamed)
            streams["rows"] = Stream(
                name="rows",
                dtype=request.dtype("scores"),
                tokens=shape[0],
                columns=shape[1],
                layout=MemoryLayout.rows(*shape),
            )
        if self.pairs == "shared":
            streams |= {each.name: each for each in pair_streams(request, *(held, streamed)[::order])}
        for name in sorted(work.kept if transposed and self.held == "registers" else work.kept | work.added):
            add(PARTNERS[name], across=True)

        real = request.signature.head_dim, request.signature.value_dim
        used = {
            name: (axis, multiplied(request, tile, size, real[name in ("value", "gradient")]))
            for name, (axis, size) in columns.items()
        }
        if divides := self.value_planes > 1 and bool(work.kept):
            widths = {name: self._divided(work, tile, partitions, columns[name]) for name in work.kept}
        else:
            widths = {name: tile.width(*size) for name, size in used.items()}
        leaving = [name for name in sorted(work.kept) if name in verbatim and self.output == "shared"]
        return GradientConfig(
            request=request,
            work=work,
            tile=tile,
            planes=partitions.planes * (self.value_planes if divides else 1),
            held=held,
            streamed=streamed,
            depths={name: tile.depth(*size) for name, size in used.items()},
            widths=widths,
            streams=tuple(streams.values()),
            streamed_gradients=added,
            exits={name: exit_stream("exit", request.signature.dtype, held, widths[name]) for name in leaving},
        )

    def _divided(self, work: Pass, tile: TileConfig, partitions: PartitionConfig, columns: tuple[str, int]) -> Axis:
        """A gradient's columns. Anything else that a pass sums would be counted by each owner of some."""
        share, rest = divmod(columns[1], self.value_planes)
        if work.added or work.inputs or self.output == "shared" or rest or share % (tile.size.val_dim or 1):
            raise InvalidConfig(
                f"stage: {self.value_planes} planes can divide only a multiple of that many tiles, each stored from "
                "registers, in a pass that is not fused and finds no input's gradient. Leave value_planes out."
            )
        owners = layout.plane(self.value_planes, partitions.planes)
        return Axis(columns[0], [*tile.width(columns[0], share).digits, owners])


def _dealt(
    tile: TileConfig, held: Axis, height: tuple[str, int], width: tuple[str, int], halves: bool = False
) -> tuple[Axis, Axis]:
    """Deal a result to the partitions' owners: by rows as far as they go, then by tiles of columns, or `halves`."""
    rows, grain = Axis("", tile.rows), (tile.size.val_dim or 1) // (1 + halves)
    down, across = height[1] // rows.size, width[1] // grain
    owners: tuple[list[layout.Digit], list[layout.Digit]] = [], []
    for digit in Axis("", held.split(rows.size)[1]).owned_by(Owner.LANE, Owner.PLANE):
        by_rows = gcd(digit.size, down) if digit.owner is Owner.PLANE else 1
        by_columns = gcd(digit.size // by_rows, across)
        owners[0].append(attrs.evolve(digit, size=by_rows))
        owners[1].append(attrs.evolve(digit, size=by_columns, step=digit.step * by_rows))
        down, across = down // by_rows, across // by_columns
    columns = [*tile.width(width[0], across * grain).digits, *owners[1]]
    return Axis(height[0], [*tile.rows, layout.register(down), *owners[0]]), Axis(width[0], columns)


def _factor(name: str, dtype: DType, held: Axis, streamed: Axis, placed: MemoryLayout) -> Stream:
    return Stream(name=f"factor_of_{name}", dtype=dtype, tokens=extent(held), columns=extent(streamed), layout=placed)


def streamed_gradient(
    request: Request, tile: TileConfig, held: Axis, streamed: Axis, width: tuple[str, int], name: str
) -> StreamedGradient:
    rows = Axis("", tile.rows)
    if streamed.size % rows.size:
        raise InvalidConfig(f"tiling: a step must stream whole tiles of {rows.size} tokens; got {streamed.size}.")
    # Where keys are packed, the copy engine cannot bring in half a tile that is all padding.
    whole = request.signature.keys == "dense" or request.signature.head_dim > width[1] - 16
    halves = tile.planes > 1 and name == "query" and request.dtype("key").bytes == 2 and whole
    tokens, columns = _dealt(tile, held, extent(streamed), width, halves)
    dtype, sides = request.dtype("weights"), (extent(held), extent(streamed))
    if request.target.vendor == "cpu":  # a vector's lanes must be neighbours in memory
        sides = sides[1], sides[0]
        columns = Axis(columns.name, sorted(columns.digits, key=lambda digit: digit.owner is not Owner.LANE))
    add_buffer, wide = None, request.dtype("accumulator")
    by_engine = Feature.BULK_COPY in request.target.features and not request.deterministic and tile.planes > 1
    if by_engine and name == "query" and not request.signature.selected:  # listers are no box
        placed = MemoryLayout.panels(extent(streamed), width, 128 // wide.bytes, 16 // wide.bytes)
        add_buffer = Stream(name=f"d_{name}", dtype=wide, tokens=extent(streamed), columns=width, layout=placed)
    return StreamedGradient(
        add_buffer=add_buffer,
        factor=_factor(name, dtype, held, streamed, tile.combine_memory(*sides, dtype)),
        tokens=tokens,
        summed=tile.columns(*extent(held)),
        width=columns,
    )


def _transposes(request: Request, work: Pass, tile: TileConfig, held: Axis) -> bool:
    """Whether a fused dQ is found as Kᵀ·dSᵀ, as it is by the 16-wide MFMA in 16 bits, and by a CPU's instructions."""
    narrow = request.target.plane_size != 32 and tile.rows == (layout.lane(16),) and request.dtype("key").bytes == 2
    return work.keys_held and narrow and held.size % (tile.size.head_dim or 1) == 0


def _transposed_gradient(
    request: Request, tile: TileConfig, held: Axis, streamed: Axis, width: tuple[str, int], name: str
) -> StreamedGradient:
    """Lanes then add to adjacent columns, and each plane needs only its own columns of the keys."""
    columns, tokens = _dealt(tile, held, width, extent(streamed))
    transposing = Feature.TRANSPOSING_READ in request.target.features
    on_cpu, dtype = request.target.vendor == "cpu", request.dtype("weights")
    if on_cpu:
        placed = tile.project_memory(extent(streamed), extent(held), dtype)
    else:
        placed = banked.crossing(extent(held), extent(streamed), transposing)
    return StreamedGradient(
        factor=_factor(name, dtype, held, streamed, placed),
        tokens=tokens,
        summed=(tile.columns if transposing else tile.depth)(*extent(held)),
        width=columns,
        transposed=True,
        slots=1,
        padding=(0, 0) if on_cpu else (streamed.size, columns.size),
    )
