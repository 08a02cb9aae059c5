"""The stage of a GEMM: partitions in rows and columns, under which both operands stream past."""

from __future__ import annotations

import attrs

from attnkit.blueprint import Proposal
from attnkit.components.stage.layouts import exit_stream, extent
from attnkit.dsl import Pending, Shared, Variable
from attnkit.layout import Axis, Owner, plane, register
from attnkit.targets import Feature
from attnkit.traits import GemmSignature, InvalidConfig, Request, Sizes, Stream, TileConfig, Unavailable


@attrs.frozen(kw_only=True)
class ProductStage:
    """The layouts and memory of one tile of A · Bᵀ."""

    tile: TileConfig
    planes: int
    rows: Axis
    columns: Axis
    depth: Axis
    streams: tuple[Stream, Stream]
    """A's and B's. A transposed operand's tokens run along the depth."""
    holds_b: bool
    output_memory: Stream | None

    @classmethod
    def of(cls, request: Request, signature: GemmSignature, proposal: Proposal) -> ProductStage:
        """Round a proposal's sizes up to whole tiles, and lay them out."""
        chosen, target = proposal.components, request.target
        if chosen.tile is None or chosen.partitioner is None:
            raise InvalidConfig("routine: a proposal for a GEMM needs a tile and a partitioner.")
        tile = chosen.tile.expand_config(request, Sizes(), chosen.partitioner.lanes(target))
        partitions = chosen.partitioner.expand_config(request, tile, None, proposal.planes)
        planes = partitions.planes * proposal.column_planes
        if planes > target.max_planes:
            raise Unavailable(f"partitioner: a cube of {target} has at most {target.max_planes} planes; got {planes}.")
        owners, tiles = Axis("partition", partitions.owners), -(-proposal.rows // (tile.size.seq_q or 1))
        names = ("column", "row") if proposal.holds_b else ("row", "column")
        share = tile.columns(names[1], _whole(proposal.columns, tile.size.seq_kv))
        # Where units own partitions, neighbours take neighbouring rows, which a transposed operand has side by side.
        held = Axis(
            names[0], [*tile.rows, *owners.owned_by(Owner.LANE), register(tiles), *owners.owned_by(Owner.PLANE)]
        )
        streamed = Axis(names[1], [*share.digits, plane(proposal.column_planes, partitions.planes)])
        rows, columns = (streamed, held) if proposal.holds_b else (held, streamed)
        depth = tile.depth("depth", _whole(proposal.depth, tile.size.head_dim))

        def stream(name: str, free: Axis, transposed: bool) -> Stream:
            tokens, across = map(extent, (depth, free) if transposed else (free, depth))
            dtype, place = request.dtype("key"), tile.combine_memory if transposed else tile.project_memory
            layout, verbatim = place(tokens, across, dtype), dtype is signature.dtype
            return Stream(name=name, dtype=dtype, tokens=tokens, columns=across, layout=layout, verbatim=verbatim)

        a, b = signature.transposed
        streams = stream("a", rows, a), stream("b", columns, b)
        output = exit_stream("output", signature.out_dtype, rows, columns) if proposal.bulk_output else None
        if output and not _suits_engine(request, signature, rows, columns, output):
            raise InvalidConfig(
                "routine: bulk_output needs a copy engine, aligned rows of the result, no split, and planes that each "
                "hold a multiple of 8 rows and of 128 bytes across. Leave it out."
            )
        return cls(
            tile=tile,
            planes=planes,
            rows=rows,
            columns=columns,
            depth=depth,
            streams=streams,
            holds_b=proposal.holds_b,
            output_memory=output,
        )

    def multiply(self, sums: Variable, a: Shared, b: Shared) -> Pending:
        """Add one step's terms."""
        held, streamed = (b, a) if self.holds_b else (a, b)
        return self.tile.project(sums, held, streamed, self.depth, accumulate=True)


def _whole(elements: int, tile: int | None) -> int:
    return elements + -elements % (tile or 1)


def _suits_engine(request: Request, signature: GemmSignature, rows: Axis, columns: Axis, output: Stream) -> bool:
    boxes = output.layout.swizzle and rows.plane_run % 8 == 0 and columns.plane_run * output.dtype.bytes % 128 == 0
    plain = signature.out_rows == "aligned" and not signature.split
    return bool(boxes and plain and Feature.BULK_COPY in request.target.features)
