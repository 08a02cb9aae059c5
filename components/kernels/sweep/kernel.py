"""A program's kernels, in launch order."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import attrs

from attnkit import dsl
from attnkit.blueprint import Blueprint
from attnkit.blueprint.blueprint import forced_for
from attnkit.blueprint.cpu_operands import unwidened_precisions
from attnkit.blueprint.expansion import make_request
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.passes import KernelPass, Product, Role
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.table import table_kernels
from attnkit.components.kernels.sweep.job import SweepJob, SweepTrace
from attnkit.components.kernels.sweep.layout import SweepLayout, lay_out
from attnkit.components.kernels.sweep.places import Places, summed_outputs
from attnkit.components.kernels.sweep.search import Seeker
from attnkit.components.kernels.sweep.trace import TracedPairs
from attnkit.dsl.pairs import Node, Program, Sweep, schedule
from attnkit.layout import spread
from attnkit.targets import DType
from attnkit.traits import InvalidConfig, Unavailable


class Passes(NamedTuple):
    """The kernels, and what they ask of their caller."""

    passes: list[KernelPass]
    kept: dict[str, DType]
    """Tensors of a number a row, which the caller supplies, and may give to the program's derivatives."""
    summed: set[str]
    """The outputs that many cubes add to. They must start as zeros."""


def sweep_passes(
    traced: TracedPairs, program: Program, how: Blueprint, known: Collection[str], deterministic: bool
) -> Passes:
    """`how` has the components that are forced, and `known` the names of the tensors at hand."""
    sweeps, kept = schedule(program, known)
    summed = summed_outputs(program, sweeps)
    tracer = _Tracer(traced, how, deterministic, {*known, *map(traced.graph.name, kept)}, summed)
    passes = [each for sweep in sweeps for each in tracer.passes(sweep)]
    return Passes(tracer.tables + passes, {traced.graph.name(leaf): leaf.dtype for leaf in kept}, summed)


class _Tracer:
    def __init__(
        self, traced: TracedPairs, how: Blueprint, deterministic: bool, given: set[str], summed: set[str]
    ) -> None:
        self._graph, self._summed = traced.graph, summed
        self._blueprint = attrs.evolve(how, mask=traced.mask)
        target, signature = traced.request.target, traced.request.signature
        narrow = unwidened_precisions(target, signature, forced_for(how, target.name))
        request = make_request(target, signature, narrow[0]) if narrow else traced.request
        self._request = attrs.evolve(request, deterministic=deterministic)
        self._kept = {leaf for leaf in list(traced.graph.definitions) if traced.graph.name(leaf) in given}
        self._blocks: set[Blocks] = set()
        self.tables: list[KernelPass] = []

    def passes(self, sweep: Sweep) -> Iterator[KernelPass]:
        """A sweep whose sums do not fit together is divided."""
        if sweep.held is None:
            yield KernelPass(Role.PREPARE, self._pairless(sweep))
            return
        try:
            layout = lay_out(self._graph, sweep, self._blueprint, self._request, spills=False)
        except (InvalidConfig, Unavailable):
            if halves := sweep.halves(self._graph):
                yield from (each for half in halves for each in self.passes(half))
                return
            layout = lay_out(self._graph, sweep, self._blueprint, self._request, spills=True)
        sizes, keys_held = (layout.held.size, layout.streamed.size), sweep.held == "key"
        blocks = Blocks(*sizes, keys_held=keys_held, heads_packed=self._graph.gathers, each_head=True)
        if blocks not in self._blocks:
            self._blocks.add(blocks)
            self.tables += [KernelPass(Role.PLAN, x) for x in table_kernels(self._blueprint, self._request, blocks)]
        if fields := sweep.fields(self._graph):
            yield KernelPass(Role.PREPARE, self._pairless(Sweep(held=None), fields))
        streams = {key: stream.name for key, stream in layout.streams.items()}
        dots = [pair for leaf in sweep.dots(self._graph) for pair in self._graph.pairs(leaf)]
        products = [Product("dot", *(streams.get((each, False), "held") for each in pair)) for pair in dots]
        products += [Product("sums", "weights", streams[rows, True]) for rows in sweep.partners()]
        kernel, names = self._kernel(sweep, layout, blocks), tuple(dict.fromkeys(streams.values()))
        yield KernelPass(Role.ATTEND, kernel, sweep.held, names, tuple(products), ("sums",) * len(sweep.combined))

    def _kernel(self, sweep: Sweep, layout: SweepLayout, blocks: Blocks) -> dsl.Kernel:
        request = self._request
        with layout.kernel(
            f"sweep_{sweep.held}",
            # Weights must agree with an LSE that was found with the same approximations.
            half_precision=bool(self._graph.guesses) and request.dtype("weights").bytes == 2,
            flushes=True,
        ) as kernel:
            variant = Variant(self._blueprint, request, blocks.side)
            places = Places(self._graph, variant, sweep, self._kept, self._summed)
            trace, extent = SweepTrace(self._graph, sweep, layout, variant, blocks, places), blocks.extent(variant)
            layout.launch(extent)
            jobs_of = Seeker(trace, sweep.search).jobs if sweep.search else lambda work: [SweepJob(trace, work)]
            layout.run(extent, layout.distinct, layout.planes, jobs_of)
        return kernel

    def _pairless(self, sweep: Sweep, fields: Sequence[Node] = ()) -> dsl.Kernel:
        """A kernel over the rows, or over their elements. It also leaves the `fields` of a sweep that follows."""
        target, width = self._request.target, max((term.domain.width for term in sweep.terms), default=0)
        planes, vector = (1, 1) if target.vendor == "cpu" else (4, 8)
        step = target.plane_size if target.vendor == "cpu" else 8 * vector
        rows, columns = (32, -(-width // step) * step) if width else (planes * target.plane_size, 1)
        with dsl.kernel("rows", target, planes) as kernel:
            variant, cube = Variant(self._blueprint, self._request), dsl.cube_index()
            axes = spread(("query", rows), ("column", columns), planes=planes, lanes=target.plane_size, vector=vector)
            sequences, places = variant.sequences, Places(self._graph, variant, sweep, self._kept, self._summed)
            (outer, strips), heads = sequences.tiles("query", rows), sequences.heads
            dsl.launch(outer.to(DType.int64) * heads * strips)
            b, strip = sequences.locate("query", cube // strips // heads, cube % strips, rows)
            site = variant.site(b, cube // strips % heads).at(q_idx=strip * rows + dsl.iota(axes[0]))
            replay, own = places.replay(site, dsl.iota(axes[1])), site.q_idx < site.q_len
            own = own & (dsl.iota(axes[1]) < width) if width else own
            for holds, message in sweep.checks:
                dsl.check(replay(holds), message)
            failed = dsl.failed()
            for place, node in enumerate(fields):
                tensor, before, row = places.fields(site, len(fields))
                tensor.store(replay(node), *before, place, row, where=own)
            for term in sweep.terms:
                value = dsl.where(failed, float("nan"), replay(term.value))
                places.write(term, value.broadcast(*axes[: 1 + bool(width)]), replay, own)
        return kernel
