"""What users of PyTorch's attention pass besides q, k and v, through our drop-in and through its own back ends."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import attrs
import torch
from torch import Tensor

from attnkit.cli.bench.contest import DIRECTIONS, Contender, contest
from attnkit.cli.bench.peers import masking_peers
from attnkit.cli.bench.reference import Formula
from attnkit.cli.bench.report import OURS, Row
from attnkit.cli.bench.settings import Settings, Shape
from attnkit.compat import scaled_dot_product_attention

_GPU = Shape(256, 4, 4, 256, 32), Shape(8, 16, 16, 2048, 64)
_CPU = Shape(16, 4, 4, 256, 32), Shape(2, 4, 4, 1024, 64)
_TINY = (Shape(2, 2, 2, 128, 64),) * 2


def extras(settings: Settings) -> Iterator[Row]:
    """Both passes of each. The first has the shape of AlphaFold's triangle attention."""
    short, long = _TINY if settings.tiny else _GPU if settings.gpu else _CPU
    draw: dict[str, Any] = {"generator": settings.generator("extras"), "device": settings.device}

    def bias(shape: Shape) -> Tensor:
        return torch.randn(1, shape.heads, shape.length, shape.length, dtype=settings.dtype, **draw)

    yield from _both_passes("a learned pair bias", short, settings, attn_mask=bias(short).requires_grad_())
    yield from _both_passes("a dense bias", long, settings, attn_mask=bias(long))
    visible = torch.rand(long.batch, 1, long.length, long.length, **draw) > 0.3
    yield from _both_passes("a boolean mask", long, settings, attn_mask=visible)
    yield from _both_passes("dropout", long, settings, dropout_p=0.1)
    if settings.gpu:
        single = attrs.evolve(settings, dtype=torch.float32)
        yield from _both_passes("float32", long._replace(batch=long.batch // 2), single)


def _formula(shape: Shape, attn_mask: Tensor | None = None, dropout_p: float = 0) -> Formula | None:
    """There is none for dropout, whose pattern is ours alone."""
    if attn_mask is None:
        return None if dropout_p else Formula()
    whole = attn_mask.detach().expand(shape.batch, shape.heads, -1, -1)
    if attn_mask.dtype is torch.bool:
        return Formula(mask=lambda b, h, q_idx, kv_idx: whole[b, h, q_idx, kv_idx])
    return Formula(score=lambda score, b, h, q_idx, kv_idx: score + whole[b, h, q_idx, kv_idx])


def _both_passes(name: str, shape: Shape, settings: Settings, **options: Any) -> Iterator[Row]:
    ours = Contender(OURS, partial(scaled_dot_product_attention, **options), _formula(shape, **options), ours=True)
    learned = [each for each in options.values() if isinstance(each, Tensor) and each.requires_grad]
    contenders = [attrs.evolve(each, learned=learned) for each in (ours, *masking_peers(settings, **options))]
    for direction, backward in DIRECTIONS:
        row = Row(f"{shape} {name} {direction}", direction)
        tensors = settings.tensors(shape, row.case, backward)
        yield contest(row, contenders, tensors, Formula().flops(shape, settings.device), backward, settings)
