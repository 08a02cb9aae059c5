"""The tile shapes of a forward call. A batch that mixes prompts with decoding has two, and each sequence takes one."""

from __future__ import annotations

import attrs

from attnkit import dsl
from attnkit.blueprint import Config
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.variant import Variant
from attnkit.dsl import Tile
from attnkit.targets import Feature
from attnkit.traits import InvalidConfig, MemoryMembers, Site, Stream

_LONG_RUN = 32
"""Tokens of one head in a box, where no sequence is expected to be much shorter. Each box takes time to ask for."""


@attrs.frozen(eq=False)
class Shape:
    """One of them, and the kernel that has it."""

    config: Config
    blocks: Blocks
    suffix: str = ""
    """Of its kernel's name and its workspaces'."""
    border: int | None = None
    """Where there are two shapes, the most rows that a sequence has in the narrow one."""

    @property
    def streams(self) -> list[Stream]:
        """What stage memory brings in."""
        run = self.blocks.run if self.blocks.heads_packed else None
        return [attrs.evolve(each, run=run) if each.held else each for each in self.config.stage_config.streams]

    def takes(self, variant: Variant, q_len: Tile) -> dsl.Value:
        """Whether a sequence of this many queries is its own."""
        if self.border is None:
            return True
        return q_len <= self.few(variant) if self.config.request.signature.few_queries else q_len > self.few(variant)

    def few(self, variant: Variant) -> Tile:
        """The most queries of a sequence that the narrow shape takes."""
        assert self.border is not None
        return dsl.maximum(self.border // variant.sequences.group, 1)

    @property
    def fills_in(self) -> bool:
        """Whether its cubes start beside the wide shape's, on whichever processors those leave free."""
        request = self.config.request
        overlaps = self.border is not None and Feature.OVERLAPPED_LAUNCH in request.target.features
        return overlaps and request.signature.few_queries

    def unit(self, variant: Variant, site: Site) -> Tile:
        """`Variant.unit` for the rows of a tile, which cannot depend on the head if they have several."""
        return variant.unit(site.at(h=dsl.symbol("head")) if self.blocks.heads_packed else site)


def tile_shapes(config: Config, other: Config | None) -> list[Shape]:
    """The shapes of a config and of the one beside it, if there is one. The wide one comes first."""
    if other is not None:
        wide, narrow = sorted((config, other), key=lambda each: each.request.signature.few_queries)
        many, few = wide.stage_config.queries.size, narrow.stage_config.queries.size
        if few < many:
            # A GPU's wide tile keeps pace with memory though most of its rows are padding. A CPU pays for each.
            border = max(few, many // (2 if config.request.target.vendor == "cpu" else 8))
            return [Shape(wide, _blocks(wide), "", border), Shape(narrow, _blocks(narrow), "_narrow", border)]
    return [Shape(config, _blocks(config))]


def _blocks(config: Config) -> Blocks:
    stage, signature = config.stage_config, config.request.signature
    least = 1 if config.memory.cooperative else MemoryMembers.of(config.memory).least_run
    run = 1 if stage.query_memory is None else least
    if signature.selected and stage.query_memory is not None and not config.memory.cooperative:
        raise InvalidConfig("memory: `selected` keys are gathered by the planes that use them. Use AsyncCopy.")
    if run is not None and run > 1 and signature.keys == "packed" and not signature.splits:
        run = _LONG_RUN
    blocks = Blocks(stage.queries.size, stage.keys.size)
    if signature.keys == "paged" and least is not None and least > 1:
        blocks = attrs.evolve(blocks, page_run=signature.page_run(stage.keys.size))
    if run is None or blocks.rows % run:
        return blocks
    packed = attrs.evolve(blocks, heads_packed=True, run=run)
    return packed if signature.few_queries or _gains_by_packing(config, packed) else blocks


def _gains_by_packing(config: Config, packed: Blocks) -> bool:
    """A wide tile of several heads wastes fewer rows on a short sequence, and fewer keys on a mask's edge.

    But it can use no pattern of a mask table, and what was one number for its head becomes one for each row.
    """
    request, signature = config.request, config.request.signature
    ragged = signature.keys != "dense" and request.target.vendor != "cpu"  # a CPU's tile is too small to waste much
    if request.coded("query") or signature.dropout or not (signature.splits or ragged):
        return False
    with dsl.kernel("probe", request.target, 1), dsl.valid_where(lambda: False):
        variant, zero, head = Variant(config.blueprint, request), dsl.as_tile(0), dsl.symbol("head")
        site = variant.site(dsl.cube_index(), head)
        anywhere = site.at(q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
        score = variant.score(anywhere, dsl.scalar("product", variant.dtype), checked=False)
        is_band = packed.solve(variant, site, zero).tight
        return is_band and (signature.splits or not dsl.depends_on(score, head))
