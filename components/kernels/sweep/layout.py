"""Lays a sweep out with the components that the backward pass would take, for as many operands as it has."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from attnkit.blueprint import Blueprint, Implementation, Proposal
from attnkit.blueprint.backward import backward_proposer, head_multiple
from attnkit.blueprint.blueprint import overlay
from attnkit.blueprint.config import LoopConfig
from attnkit.blueprint.expansion import check_shared, first_valid, settle_tiling
from attnkit.components.stage.gradient import streamed_gradient
from attnkit.components.stage.layouts import elements, extent, held_axis
from attnkit.dsl.pairs import KEY, Graph, Operand, Sweep
from attnkit.layout import Axis, MemoryLayout
from attnkit.traits import (
    Pass,
    Request,
    Stream,
    StreamedGradient,
    TileConfig,
    Unavailable,
)

_SPARE_REGISTERS = 24
"""For addresses, row values, and what the vector work has in hand."""
_LEAST_COLUMNS = 32
"""Narrower steps cost more than dividing the sweep does."""
_VOTE_BYTES = 288
"""For the planes of a search to agree through."""
_FEW_VALUES = 4
"""The most sums and fields of a light sweep."""


@attrs.frozen(kw_only=True)
class SweepLayout(LoopConfig):
    """An operand that is projected and has no stream stays in registers."""

    tile: TileConfig
    planes: int
    held: Axis
    streamed: Axis
    multiple: int
    """Heads are padded to it."""
    streams: Mapping[tuple[Operand, bool], Stream]
    """By operand, and whether it is combined rather than projected. Two may be one."""
    fields: Stream | None
    """That of the streamed queries' `Sweep.fields`."""
    crossings: Sequence[StreamedGradient]
    """For each product that sums over the held side."""

    @property
    def distinct(self) -> list[Stream]:
        return [*dict.fromkeys(self.streams.values()), *filter(None, [self.fields])]

    def depth(self, operand: Operand) -> Axis:
        return self.tile.depth(*_columns(operand.domain.width, self.multiple))

    def width(self, columns: int) -> Axis:
        return self.tile.width(*_columns(columns, self.multiple))


def _columns(width: int, multiple: int) -> tuple[str, int]:
    return "column", -(-width // multiple) * multiple


def lay_out(graph: Graph, sweep: Sweep, blueprint: Blueprint, request: Request, spills: bool) -> SweepLayout:
    """The first that fits. As a last resort, one that `spills` takes the narrowest steps, or too many registers."""
    signature, operands = request.signature, [*sweep.projected(graph), *sweep.partners()]
    widest = max((each.domain.width for each in operands), default=signature.head_dim)
    copied = all(each.value in graph.boxes for each in operands) and signature.keys != "paged"
    plain: dict[str, Any] = {"query": None, "key": None, "value": None, "aligned": signature.aligned and copied}
    asked = attrs.evolve(request, signature=attrs.evolve(signature, head_dim=widest, value_dim=widest, **plain))
    _, forced, propose = backward_proposer(blueprint, asked)
    crosses = any(rows.domain.side == sweep.held for rows in sweep.partners())
    work = Pass(keys_held=False, sweep=True, light=_is_light(graph, sweep))
    work = Pass(keys_held=False, added=frozenset({"key"})) if crosses else work

    def narrowed() -> Iterator[Proposal]:
        for each in dict.fromkeys(each.replace(stage=None) for each in propose(work)):
            least = 1 if spills else min(each.columns, _LEAST_COLUMNS)
            yield from (attrs.evolve(each, columns=max(each.columns // share, least)) for share in (1, 2, 4))

    def build(proposal: Proposal, strict: bool) -> SweepLayout:
        layout = _lay_out(graph, sweep, request, widest, overlay(forced, proposal.components), proposal)
        if strict and (needed := _registers(graph, sweep, layout)) > _register_budget(layout):
            raise Unavailable(f"tiling: this sweep needs {needed} registers a unit.")
        return layout

    proposals = list(dict.fromkeys(narrowed()))
    attempts = [(each, True) for each in proposals] + [(each, False) for each in proposals if spills]
    return first_valid(attempts, lambda attempt: build(*attempt))


def _is_light(graph: Graph, sweep: Sweep) -> bool:
    """Whether a unit holds little more than one tile of scores."""
    loads = any(node.op == "load" and KEY in node.axes for node in graph.behind(sweep.of_pairs()))
    values = len(sweep.reduced) + len(sweep.fields(graph)) + sum(term.domain.kind == "pair" for term in sweep.terms)
    return len(sweep.dots(graph)) == 1 and not (sweep.combined or sweep.scans(graph) or loads) and values <= _FEW_VALUES


def _lay_out(
    graph: Graph, sweep: Sweep, request: Request, widest: int, chosen: Implementation, proposal: Proposal
) -> SweepLayout:
    assert chosen.memory and chosen.schedule and chosen.batch and sweep.held
    dtype, multiple = request.dtype("key"), head_multiple(request, chosen)
    padded = _columns(widest, multiple)[1]
    tile, partitions, tiling = settle_tiling(request, chosen, proposal, (padded, padded))
    held = held_axis(sweep.held, tile, partitions, tiling)
    streamed = tile.columns("key" if sweep.held == "query" else "query", elements(tiling, "seq_kv"))
    streams: dict[tuple[Operand, bool], Stream] = {}

    def add(operand: Operand, across: bool) -> None:
        stays, columns = operand.domain.side == sweep.held, _columns(operand.domain.width, multiple)
        tokens = extent(held if stays else streamed)
        placed = (tile.combine_memory if across else tile.project_memory)(tokens, columns, dtype)
        other = streams.get((operand, not across))
        role = operand.domain.side if operand.domain.width == request.signature.head_dim else "value"
        stream = Stream(
            name=f"{role}_{len(streams)}",
            dtype=dtype,
            tokens=tokens,
            columns=columns,
            layout=placed,
            held=stays,
            verbatim=operand.value in graph.boxes and operand.value.dtype is dtype,
        )
        streams.setdefault((operand, across), other if other and other.layout == placed else stream)

    in_registers = request.target.vendor != "nvidia" or dtype.bytes > 2
    for operand in sweep.projected(graph):
        if operand.domain.side != sweep.held or not in_registers:
            add(operand, across=False)
    for operand in sweep.partners():
        add(operand, across=True)
    crossings = [
        streamed_gradient(request, tile, held, streamed, _columns(rows.domain.width, multiple), f"crossing_{number}")
        for number, rows in enumerate(each for each in sweep.partners() if each.domain.side == sweep.held)
    ]
    shape, fields = (("field", len(sweep.fields(graph))), extent(streamed)), None
    if shape[0][1]:
        fields = Stream(
            name="rows", dtype=graph.dtype, tokens=shape[0], columns=shape[1], layout=MemoryLayout.rows(*shape)
        )
    distinct = [*dict.fromkeys(streams.values()), *filter(None, [fields])]
    needed = chosen.memory.expand_config(request, distinct) + sum(x.slots * x.factor.bytes for x in crossings)
    needed += 1024 * bool(crossings) + _VOTE_BYTES * bool(sweep.search)
    if distinct:
        check_shared(request, needed, distinct, chosen.memory.buffers)
    return SweepLayout(
        request=request,
        tile=tile,
        planes=partitions.planes,
        held=held,
        streamed=streamed,
        multiple=multiple,
        streams=streams,
        fields=fields,
        crossings=crossings,
        memory=chosen.memory,
        schedule=chosen.schedule,
        schedule_config=chosen.schedule.expand_config(request, chosen.memory, partitions.planes),
        batch=chosen.batch,
    )


def _registers(graph: Graph, sweep: Sweep, layout: SweepLayout) -> int:
    """A rough count of a unit's."""
    request, units = layout.request, layout.planes * layout.request.target.plane_size
    rows, narrow = layout.held.registers, request.dtype("key").bytes / 4
    kept = [
        (leaf, rows) for leaf, parts in sweep.combined.items() for _, rows in parts if rows.domain.side != sweep.held
    ]
    sums = {
        (leaf, addend.factor, addend.follows): rows * layout.width(partner.domain.width).registers
        for leaf, parts in sweep.combined.items()
        for addend, partner in parts
        if (leaf, partner) in kept
    }
    settled = 2 if request.signature.dtype.bytes == 4 else 1
    staying = [x for x in sweep.projected(graph) if (x, False) not in layout.streams]
    operands = sum(rows * layout.depth(each).registers for each in staying) * narrow
    scores = rows * layout.streamed.registers * (len(sweep.dots(graph)) + narrow / 2 * len(sweep.partners()))
    moving = {each for each in layout.streams.values() if not each.held and layout.memory.cooperative}
    crossing = sum(each.tokens.registers * each.width.registers for each in layout.crossings)
    return int(sum(sums.values()) * settled + operands + scores + sum(x.bytes for x in moving) / 4 / units + crossing)


def _register_budget(layout: SweepLayout) -> int:
    target = layout.request.target
    share = target.processor_registers // (layout.planes * target.plane_size)
    return min(target.unit_registers, share - 24 * (layout.schedule_config.planes > layout.planes)) - _SPARE_REGISTERS
