"""The same score and mask functions, given to attnkit and to compiled FlexAttention."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import attnkit as ak
from attnkit.cli.bench.contest import DIRECTIONS, Contender, contest
from attnkit.cli.bench.reference import Formula, Mask, causal, documents, window
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings
from attnkit.components import BlockSparse

_BLOCK, _DENSITIES = 128, (0.1, 0.25, 0.5)


def formulas(settings: Settings) -> dict[str, Formula]:
    """The five variants, as a user would write them."""
    shape, tokens = settings.shapes.variant, settings.shapes.document
    size = shape.length // 8
    slopes = torch.exp2(-8 * torch.arange(1, shape.heads + 1, device=settings.device) / shape.heads)

    def alibi(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + slopes[h] * (kv_idx - q_idx)

    def softcap(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return 30 * torch.tanh(score / 30)

    return {
        "causal": Formula(mask=causal),
        "alibi": Formula(alibi, causal),
        "softcap": Formula(softcap, causal),
        f"window {size}": Formula(mask=window(size)),
        f"documents of {tokens}": Formula(mask=documents(tokens, shape.length, settings.device)),
    }


def variants(settings: Settings) -> Iterator[Row]:
    """Both passes of each variant."""
    for name, formula in formulas(settings).items():
        ours = Contender(OURS, ak.Attention(score=formula.score, mask=formula.mask), formula)
        yield from _both_passes(name, ours, formula, settings)


def block_sparse(settings: Settings) -> Iterator[Row]:
    """A random pattern of blocks, whose diagonal is selected. The rate stays level if time follows density."""
    shape = settings.shapes.variant
    count = -(-shape.length // _BLOCK)
    draws = torch.rand(count, count, generator=torch.Generator().manual_seed(0)).fill_diagonal_(-1)
    ranks = draws.flatten().argsort().argsort().view(count, count).to(settings.device)
    attend = ak.Attention(mask=BlockSparse(_BLOCK))
    for density in _DENSITIES:
        blocks = ranks < max(round(density * count**2), count)
        formula = Formula(mask=_selecting(blocks))
        ours = Contender(OURS, functools.partial(attend, inputs={"blocks": blocks}), formula)
        yield from _both_passes(f"{density:.0%} of blocks of {_BLOCK}", ours, formula, settings)


def _selecting(blocks: Tensor) -> Mask:
    return lambda b, h, q_idx, kv_idx: blocks[q_idx // _BLOCK, kv_idx // _BLOCK]


def _both_passes(name: str, ours: Contender, formula: Formula, settings: Settings) -> Iterator[Row]:
    """FlexAttention has no backward pass on the CPU, so there ours stands alone."""
    shape = settings.shapes.variant
    peer, flops = flex(formula, shape.length, settings), formula.flops(shape, settings.device)
    for direction, backward in DIRECTIONS:
        row = Row(f"{shape} {name} {direction}", direction)
        # On a GPU both sides time training's forward pass, which spares Flex a second graph for inference.
        tensors = settings.tensors(shape, row.case, training=settings.gpu or backward)
        contenders = [ours] if backward and not settings.gpu else [ours, peer]
        yield contest(row, contenders, tensors, flops, backward, settings)


def flex(
    formula: Formula, length: int, settings: Settings, keys: int | None = None, batch: int | None = None
) -> Contender:
    """Compiled FlexAttention. Its block mask is built in its first call."""
    # Without `fullgraph`, running out of recompilations would time the unfused fallback.
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)

    @functools.cache
    def blocks() -> BlockMask | None:
        return formula.mask and create_block_mask(formula.mask, batch, None, length, keys or length, settings.device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return compiled(q, k, v, score_mod=formula.score, block_mask=blocks(), enable_gqa=q.shape[1] != k.shape[1])

    return Contender("Flex", attend)
