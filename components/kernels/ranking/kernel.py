"""A cube holds a tile of queries. Each step scores one tile of keys for one head, and adds to the group's total.

With few queries, a cube of one plane holds one, and its heads are the rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs

from attnkit import dsl
from attnkit.blueprint import Config
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.passes import KernelPass, Product, Role
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.table import table_kernels
from attnkit.components.kernels.masks.walk import Walk
from attnkit.components.kernels.ranking.shortlist import Shortlist
from attnkit.dsl import Pending, Tile, Variable
from attnkit.layout import Axis, MemoryDigit, MemoryLayout, lane, register
from attnkit.targets import DType
from attnkit.traits import Phase, Read, Site, StageConfig, Step, Work

_SPOILT = -2
"""What a GPU lists for rows whose input is bad. No index may be that, so attention over the list gives NaN."""


def ranking_passes(config: Config) -> list[KernelPass]:
    """The kernels of `top_k`, in launch order. The config's values play no part."""
    request, stage = config.request, config.stage_config
    blocks = Blocks(1 if request.signature.few_queries else stage.queries.size, stage.keys.size)
    streams = [attrs.evolve(each, held=False) for each in (stage.query_memory, stage.key_memory) if each]
    with config.kernel("top_k") as kernel:
        variant = Variant(config.blueprint, request)
        extent = attrs.evolve(blocks.extent(variant), heads=_lists().size(1))
        cubes = config.launch(extent)
        config.run(extent, streams, stage.planes, lambda work: [_RankingJob(stage, variant, blocks, work, cubes)])
    names, products = tuple(each.name for each in streams), (Product("scores", "query", "key"),)
    tables = [KernelPass(Role.PLAN, each) for each in table_kernels(config.blueprint, request, blocks)]
    return [*tables, KernelPass(Role.ATTEND, kernel, "query", names, products)]


def _lists() -> dsl.Tensor:
    return dsl.Tensor("output", DType.int32, [None] * 4, writable=True)


class _RankingJob:
    """One tile of queries, or one query, for one group of heads. The mask is asked about the group's first."""

    def __init__(self, config: StageConfig, variant: Variant, blocks: Blocks, work: Work, cubes: Tile) -> None:
        self._config, self._variant, self._group, self._cubes = config, variant, work.h, cubes
        self._heads, self._few = variant.request.signature.ranked_heads, variant.request.signature.few_queries
        self._site, tile = blocks.place(variant, attrs.evolve(work, h=work.h * self._heads))
        self._walk = Walk(variant, self._site, blocks, tile)
        self._turns = -(-self._heads // config.queries.size) if self._few else self._heads
        """The steps that one tile of keys takes."""
        self.steps = self._walk.steps * self._turns

    def _rows(self, step: Tile, rows: Axis) -> Site:
        site, turn = self._site, step % self._turns
        if not self._few:
            return site.at(h=site.h + turn, q_idx=self._walk.top + dsl.iota(rows))
        member = turn * rows.size + dsl.iota(rows)
        query = dsl.nonnegative(dsl.where(member < self._heads, self._walk.top, site.q_len))
        return site.at(h=site.h + dsl.minimum(member, self._heads - 1), q_idx=query)

    def _key_site(self, step: Tile) -> Site:
        return self._site if self._few else self._site.at(h=self._site.h + step % self._turns)

    def read(self, stream: str, step: Tile) -> Read:
        def read(tokens: Axis, columns: Axis) -> Tile:
            site = self._rows(step, tokens) if stream == "query" else self._key_site(step)
            token = site.q_idx if stream == "query" else self._walk.tokens(step // self._turns, tokens)
            return self._variant.read_at(stream, site, token, dsl.iota(columns)).broadcast(tokens, columns)

        return read

    def begin(self) -> Sequence[Phase]:
        config, variant = self._config, self._variant
        self._total = Variable.of("total", dsl.full(0, variant.dtype, config.queries, config.keys))
        rows, self._keys = config.queries, config.keys
        if self._few:  # one row is left, so every lane takes keys
            lanes = math.gcd(config.request.target.plane_size, config.keys.size)
            rows, self._keys = Axis("query", ()), Axis("key", [lane(lanes), register(config.keys.size // lanes)])
        self._queries = self._walk.top + dsl.iota(rows)
        sizes = _lists().size(3), variant.sequences.longest_key, self._cubes
        self._shortlist = Shortlist(rows, self._keys, variant.dtype, *sizes)
        reads = ("key", "query") if config.query_memory else ("key",)
        return [Phase("project", self._project, reads=reads), Phase("rank", self._rank, needs=("project",))]

    def _project(self, step: Step) -> Pending:
        config, query = self._config, step.tiles.get("query")
        if query is None:
            read = self.read("query", step.index)(config.queries, config.head)
            held = Variable.of("query", read.to(config.request.dtype("query"))).get()
        into = Variable("scores", self._variant.dtype, config.queries, config.keys)
        return config.tile.project(into, query or held, step.tiles["key"], config.head)

    def _rank(self, step: Step) -> None:
        config, variant, index = self._config, self._variant, step.index // self._turns
        site = self._rows(step.index, config.queries).at(kv_idx=self._walk.tokens(index, config.keys))
        with dsl.postponed() as required:
            scores = variant.score(site, step.results["project"] * variant.gain("key", self._key_site(step.index)))
        _enforce(required)
        self._total.set(self._total.get() + (dsl.where(site.q_idx < site.q_len, scores, 0) if self._few else scores))
        with dsl.when(step.index % self._turns == self._turns - 1):
            site = self._site.at(q_idx=self._queries, kv_idx=self._walk.tokens(index, self._keys))
            with dsl.postponed() as required:
                visible = variant.mask(site) & variant.inside(site)
            _enforce(required)
            self._shortlist.offer(self._over_rows() if self._few else self._total.get(), visible, site.kv_idx)
            self._total.set(0)

    def _over_rows(self) -> Tile:
        """The sum of the total's rows, dealt out again."""
        layout = MemoryLayout((MemoryDigit("key", self._keys.size, 1),))
        sums = dsl.SharedBuffer("sums", self._variant.dtype, layout)[0]
        dsl.barrier()
        sums.store(dsl.reduce_sum(self._total.get(), self._config.queries))
        dsl.barrier()
        return sums.load(self._keys)

    def finish(self) -> None:
        sequences, b = self._variant.sequences, self._site.b
        sound = dsl.as_tile(sequences.check(b))
        if self._variant.request.signature.keys == "paged":
            for tokens in self._walk.samples(0, self._walk.steps):
                sequences.check_pages(b, tokens)
        spoilt = dsl.failed() | self._walk.mask_failed() | ~sound
        for place, keys in self._shortlist.finish():
            sequences.write(_lists(), "query", dsl.where(spoilt, _SPOILT, keys), b, self._group, self._queries, place)


def _enforce(required: Sequence[dsl.Requirement]) -> None:
    """Look at which scores are visible only if some index is in doubt."""
    for each in required:
        with dsl.when(dsl.any_in_plane(~each.surely), rare=True):
            dsl.enforce([each])
