"""What a row of a mask table holds: patterns, a tile of the order, a flag, a shift, a count, then that many entries.

An entry is a streamed tile's index times `radix`, plus its kind. A pattern is a tile's index, or `NONE`, and then a bit
for each of its scores, in words of 32 streamed tokens. It spares every head from evaluating a partial tile's mask.
The order says which held tile to do in this one's turn, so that lengths rise or fall as a `Batch` expects them to.
The flag says whether the mask failed a check in the row. It is there only on a GPU, for a mask that has checks.

A mask that ranges can settle has rows of bounded length. Where a row's tiles would not fit, each entry stands for
2 ** shift neighbours, which it numbers as one. The count is still of tiles.
"""

from __future__ import annotations

import attrs

from attnkit import dsl
from attnkit.components.kernels.common.blocks import Blocks
from attnkit.components.kernels.common.pairs import mask_has_bits
from attnkit.components.kernels.common.variant import Variant
from attnkit.components.kernels.masks.summaries import MaskEdges
from attnkit.dsl import Tile
from attnkit.targets import DType
from attnkit.traits import HookMembers, leaves

NONE = -1
WHOLE, PARTIAL, FIRST_PATTERN = range(3)
"""The kinds. Those from the last on are partial, and say which pattern is theirs."""
WORD = 32
_PATTERNS = 6
"""For each held tile. Further partial tiles evaluate the mask, so that patterns take memory linear in the length."""


def mask_anywhere(variant: Variant) -> tuple[Tile, bool, bool]:
    """The mask over symbols, and whether it tells sequences apart, and heads."""
    b, h = dsl.symbol("b"), dsl.symbol("h")
    anywhere = variant.site(dsl.full(0, DType.int32), h).at(b=b, q_idx=dsl.symbol("query"), kv_idx=dsl.symbol("key"))
    with dsl.valid_where(lambda: dsl.full(False, DType.bool)):
        visible = anywhere.visible(variant.blueprint.mask)
    return visible, dsl.depends_on(visible, b), dsl.depends_on(visible, h)


@attrs.frozen
class TableFormat:
    """The sizes in one table's rows."""

    blocks: Blocks
    patterns: int
    ordered: bool
    wide: bool = False
    """Whether the mask reads 64-bit values."""
    checked: bool = False
    bits: bool = False
    """Whether the mask reads a tensor that is packed into bits, which then serve every partial tile."""
    bounded: bool = False

    @classmethod
    def of(cls, variant: Variant, blocks: Blocks) -> TableFormat:
        """Patterns are kept where heads share them, unless the mask comes in blocks, whose tiles are seldom partial."""
        request = variant.request
        in_blocks = any(HookMembers.of(mask).block for mask in leaves(variant.blueprint.mask))
        with dsl.postponed() as required:
            visible, _, by_head = mask_anywhere(variant)
        with dsl.when(False):
            bounded = MaskEdges(variant, blocks, variant.site(dsl.cube_index(), dsl.cube_index())).worthwhile
        ordered = request.target.vendor == "nvidia" and not blocks.heads_packed
        bits, wide = mask_has_bits(variant), DType.int64 in dsl.loaded_types(visible)
        patterns = _PATTERNS if ordered and not (in_blocks or by_head or bits) else 0
        return cls(blocks, patterns, ordered, wide=wide, checked=bool(required), bits=bits, bounded=bounded)

    @property
    def radix(self) -> int:
        return FIRST_PATTERN + self.patterns

    @property
    def words(self) -> int:
        """Of one held token, in a pattern."""
        return -(-self.blocks.columns // WORD)

    @property
    def order_at(self) -> int:
        return self.patterns * (1 + self.words * self.blocks.rows)

    @property
    def failed_at(self) -> int:
        return self.order_at + self.ordered

    @property
    def shift_at(self) -> int:
        return self.failed_at + self.checked

    @property
    def count_at(self) -> int:
        return self.shift_at + self.bounded

    def word_at(self, pattern: Tile, word: Tile, row: Tile) -> Tile:
        """The tiles' indices come first, each at the number of its pattern."""
        return self.patterns + pattern * (self.words * self.blocks.rows) + word * self.blocks.rows + row

    def tensor(self, writable: bool = False) -> dsl.Tensor:
        """The table: [sequences, heads, held tiles, row]. A size of 1 is of what the mask does not tell apart."""
        return dsl.Tensor(
            self.blocks.table, DType.int32, [None] * 4, unit_stride=True, narrow=self.patterns > 0, writable=writable
        )
