"""Where a sweep's kernel finds each row's reductions, and how it writes its terms."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import attrs

from attnkit import dsl
from attnkit.components.kernels.backward.rows import field_place, row_fields
from attnkit.components.kernels.common.totals import BINS, Total
from attnkit.components.kernels.common.variant import Variant
from attnkit.dsl import Tile
from attnkit.dsl.pairs import KEY, QUERY, Graph, Node, Program, Replay, Sweep, Term
from attnkit.targets import DType
from attnkit.traits import Site


def summed_outputs(program: Program, sweeps: Collection[Sweep]) -> set[str]:
    """The outputs that are added to. The others are stored."""
    crossing = (x for sweep in sweeps for x in sweep.terms if x.domain.side == "key" and sweep.held == "query")
    return {term.tensor.name for term in crossing} | {name for name in program.outputs if not program.stores(name)}


class Places:
    """For one kernel. `kept` has the leaves whose tensors the caller supplies; the others have workspaces."""

    def __init__(
        self, graph: Graph, variant: Variant, sweep: Sweep, kept: Collection[Node], summed: Collection[str]
    ) -> None:
        self._graph, self._variant = graph, variant
        self._kept, self._summed, self._written = (
            kept,
            summed,
            sweep.search.root.start if sweep.search else sweep.reduced,
        )
        self._outputs = {term.tensor.name: self._declare(term) for term in sweep.terms}

    def _declare(self, term: Term) -> dsl.Tensor:
        spec, request = term.tensor, self._variant.request
        if spec.name not in self._summed:
            promises = attrs.asdict(spec, filter=attrs.filters.include("unit_stride", "alignment", "narrow"))
            return dsl.Tensor(spec.name, spec.dtype, spec.shape, writable=True, **promises)
        dtype, bins = (DType.int64, [BINS]) if request.deterministic else (self._variant.dtype, [])
        return dsl.Tensor(spec.name, dtype, [*spec.shape, *bins], writable=True)

    def _tensor_of(self, leaf: Node) -> dsl.Tensor:
        name = self._graph.name(leaf)
        if leaf in self._kept:
            return dsl.Tensor(name, leaf.dtype, [None] * 3, unit_stride=True, writable=leaf in self._written)
        return dsl.Tensor.workspace(name, leaf.dtype, self._variant.sequences.shape("query"))

    def replay(self, site: Site, column: Tile | None = None, known: Mapping[Node, Tile] = {}) -> Replay:
        """The graph at a site. A row's leaf that is not `known` is read from memory."""
        graph, sequences = self._graph, self._variant.sequences
        symbols = graph.b, graph.h, graph.q_idx, graph.kv_idx, graph.column, *graph.lengths
        values = site.b, site.h, site.q_idx, site.kv_idx, column, site.q_len, site.kv_len

        def load(leaf: Node) -> Tile:
            tile = sequences.read(self._tensor_of(leaf), "query", site.b, site.h, site.q_idx)
            return dsl.Variable.of("row", tile).get()  # as loose as it was when it was found

        return Replay(graph, {**Replay.pairing(symbols, values), **known}, load)

    def fields(self, site: Site, count: int) -> tuple[dsl.Tensor, tuple[dsl.Value, Tile], Tile]:
        """The workspace of a sweep's `fields`, and where a site's queries lie in it, before and after their field."""
        outer, row = field_place(self._variant, site.b, site.q_idx)
        return row_fields(self._variant, count, f"fields_{count}"), (outer, site.h), row

    def keep(self, site: Site, values: Mapping[Node, Tile]) -> None:
        """Store some leaves, for later kernels."""
        for leaf, value in values.items():
            self._variant.sequences.write(self._tensor_of(leaf), "query", value, site.b, site.h, site.q_idx)

    def write(self, term: Term, value: Tile, replay: Replay, counted: dsl.Value) -> None:
        """Store a term's value, or add it. It may have axes along which its place does not vary."""
        (indices, inside), tensor = replay.access(term.place), self._outputs[term.tensor.name]
        if tensor.name not in self._summed:
            tensor.store(value, *indices, where=inside & counted)
            return
        value = dsl.where(counted, value, 0).to(self._variant.dtype)
        varies = {axis.name for each in (Tile(term.place), *indices, inside) for axis in each.axes}  # rows may be heads
        for axis in (each for each in value.axes if each.name not in varies):
            value = dsl.reduce_sum(value, axis, within_plane=True)
        Total(tensor).add(value, indices, where=inside & (value != 0))


def varies_with(node: Node, side: str) -> bool:
    """Whether a node of the graph differs from query to query, or from key to key."""
    return (QUERY if side == "query" else KEY) in node.axes
